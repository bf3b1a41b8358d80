"""Joining the launch's ranks and devices through Accelerate."""

import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from accelerate import Accelerator, DDPCommunicationHookType, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState

from trainer import hardware
from trainer.config.run import Config
from trainer.data.cache import cache_folder
from trainer.errors import UserError
from trainer.launcher import environment
from trainer.meeting import join
from trainer.ranks import Ranks

logger = logging.getLogger(__name__)


@contextmanager
def own_accelerate_state() -> Iterator[None]:
    """Accelerate has one device, precision and gradient accumulation for the process. This sets the caller's aside."""
    states = AcceleratorState._shared_state, GradientState._shared_state, PartialState._shared_state
    before = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, content in zip(states, before, strict=True):
            state.clear()
            state.update(content)


def is_torchs_own(folder: str) -> bool:
    """Its compiler fills the variable in by itself. That takes seconds to import, which an eager run can save."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return folder == default_cache_dir()


def own_compiler_cache() -> AbstractContextManager[None]:
    """Unlike torch's own in /tmp, it outlives a requeue. Nodes that shared one would write the same files at once."""
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if folder is None or is_torchs_own(folder):
        # Cloned machines and containers can share a host name.
        node = os.environ.get("SLURMD_NODENAME") or f"{socket.gethostname()}-{os.environ.get('GROUP_RANK', 0)}"
        folder = str(cache_folder("compiled") / re.sub(r"[^\w-]", "_", f"node-{node}"))
    return environment(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=None)  # torch sets the second from the first


def agreed_precision(asked: str, is_given: bool, device: torch.device) -> str:
    precision = hardware.resolved_precision(asked if is_given or hardware.suits(asked, device) else "auto", device)
    # A rank that scales its loss for fp16 cannot share gradients with one that does not.
    if torch.distributed.is_initialized() and len(set(Ranks().gathered(precision))) > 1:
        logger.warning("The ranks' devices suit different precisions, so all train in fp32. --precision sets another.")
        return "fp32"
    if asked not in ("auto", precision):
        advice = " Should it overflow, pass --precision fp32." if precision == "fp16" else ""
        logger.warning(
            "The run was trained in %s, which this device lacks; choosing again: %s.%s", asked, precision, advice
        )
    return precision


def build_accelerator(config: Config, is_precision_given: bool, has_own_code: bool) -> tuple[Accelerator, str]:
    """Also gives the precision that it settled on."""
    device = hardware.default_device(config.device)
    if any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")):
        raise UserError("Imago trains with DDP; launch it without FSDP or DeepSpeed")
    if config.compress_gradients and not torch.distributed.is_nccl_available():
        raise UserError("--compress-gradients needs a build of torch with NCCL; pass --compress-gradients off")
    join(device.type)
    precision = agreed_precision(config.precision, is_precision_given, device)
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
