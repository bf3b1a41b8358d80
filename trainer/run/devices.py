"""Joining the launch's ranks and devices through Accelerate."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator, DDPCommunicationHookType, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState

from trainer import hardware
from trainer.config.run import Config
from trainer.errors import UserError

logger = logging.getLogger(__name__)


@contextmanager
def own_accelerate_state() -> Iterator[None]:
    """Accelerate has one precision and one gradient accumulation for the process. This sets the caller's aside."""
    states = AcceleratorState._shared_state, GradientState._shared_state
    before = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, content in zip(states, before, strict=True):
            state.clear()
            state.update(content)


def build_accelerator(config: Config, is_precision_given: bool, has_own_code: bool) -> tuple[Accelerator, str]:
    """Also gives the precision that it settled on."""
    device, asked = hardware.default_device(), config.precision
    if not is_precision_given and not hardware.suits(asked, device):
        logger.warning("The run was trained in %s, which this device lacks; choosing again.", asked)
        asked = "auto"
    precision = hardware.resolved_precision(asked, device)
    if any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")):
        raise UserError("Imago trains with DDP; launch it without FSDP or DeepSpeed")
    if config.compress_gradients and not torch.distributed.is_nccl_available():
        raise UserError("--compress-gradients needs a build of torch with NCCL; pass --compress-gradients off")
    ddp = DistributedDataParallelKwargs(
        broadcast_buffers=False,
        gradient_as_bucket_view=True,
        find_unused_parameters=has_own_code,  # only other people's networks and objectives may leave some out
        comm_hook=DDPCommunicationHookType.BF16 if config.compress_gradients else DDPCommunicationHookType.NO,
    )
    accelerator = Accelerator(
        cpu=device.type == "cpu",  # without this, several CPU processes would not form a group
        mixed_precision="no",  # the denoiser casts, and the learner scales the loss
        gradient_accumulation_steps=1,
        dynamo_backend="no",
        kwargs_handlers=[ddp],
    )
    hardware.tune(accelerator.device, config.deterministic)
    return accelerator, precision
