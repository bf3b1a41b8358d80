"""torch.compile for the parts of the step, with one way back to running them eagerly."""

import logging
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch._functorch import config

from trainer.ranks import Ranks
from trainer.text import cause

logger = logging.getLogger(__name__)


class Compiler:
    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self.is_new = is_on
        """Until the launch's first step is done."""
        self.started: float | None = None

    def function(self, eager: Callable[..., Any], same_on_all_ranks: bool = False) -> Callable[..., Any]:
        """Left to time its kernels, each rank may choose to add in another order. `same_on_all_ranks` forbids that."""
        if not self.is_on:
            return eager
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # what is in float32 here needs all of it
        compiled = torch.compile(eager, dynamic=False, options={"deterministic": True} if same_on_all_ranks else {})

        def attempt(*arguments: Any, **keywords: Any) -> Any:
            if self.is_on:
                try:
                    return compiled(*arguments, **keywords)
                except torch._dynamo.exc.TorchDynamoException as error:
                    logger.warning("torch.compile has failed, so training runs eagerly: %s", cause(error))
                    self.is_on = False
            return eager(*arguments, **keywords)

        return attempt

    def module(self, module: nn.Module, may_retain_graph: bool) -> AbstractContextManager[Any]:
        """Compiles it in place. Returns the settings that its forward and backward passes must run under."""
        if not self.is_on:
            return nullcontext()
        # As Module.compile does it, which keeps the names of the weights, and leaves a copy of the module eager.
        module._compiled_call_impl = self.function(module._call_impl)
        # Or the backward pass would be compiled in the middle of itself, where a failure cannot be undone.
        return config.patch(force_non_lazy_backward_lowering=True, donated_buffer=not may_retain_graph)

    def begin_step(self) -> None:
        if self.is_new and self.started is None:
            self.started = time.monotonic()
            logger.info("Compiling the step. The first time, that can take minutes; --compile off skips it.")

    def settle(self, ranks: Ranks) -> bool:
        """After the first step. Returns whether only some ranks compiled it, and so have rounded differently."""
        outcomes, self.is_new = ranks.gathered(self.is_on), False
        self.is_on = all(outcomes)
        if self.is_on:
            logger.info("Compiled in %.0f s.", time.monotonic() - (self.started or 0))
        elif any(outcomes):
            logger.warning("torch.compile has failed on rank %d, so all ranks run eagerly.", outcomes.index(False))
        return any(outcomes) and not self.is_on
