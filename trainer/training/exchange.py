"""How the ranks come to hold the same gradient."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn


class Exchange:
    """DDP averages during the backward pass, by hooks that a CUDA graph does not run. Without it, `average` does."""

    def __init__(self, loss: nn.Module, accelerator: Accelerator, uses_ddp: bool, compresses: bool) -> None:
        """Gives every rank the main rank's weights and buffers."""
        self.loss, self.accelerator, self.compresses = loss, accelerator, compresses
        self.is_due = dist.is_initialized() and not uses_ddp
        if uses_ddp:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate has no other word
                self.loss = accelerator.prepare(loss)
        if dist.is_initialized():
            for tensor in (*loss.buffers(), *(() if uses_ddp else loss.parameters())):
                dist.broadcast(tensor.detach(), src=0)

    def average(self, gradient: Tensor) -> None:
        """In place."""
        if self.is_due:
            gradient /= dist.get_world_size()
            dist.all_reduce(sent := gradient.bfloat16() if self.compresses else gradient)
            gradient.copy_(sent)

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_due, self.is_due = self.is_due, False
        try:
            with self.accelerator.no_sync(self.loss):
                yield
        finally:
            self.is_due = was_due
