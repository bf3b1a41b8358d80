"""Whether a launch replays its step as CUDA graphs."""

import logging

from trainer.config.run import Plan
from trainer.diffusion.denoiser import Denoiser
from trainer.planning.sizing import Workload
from trainer.training.objective import Denoising, Objective

logger = logging.getLogger(__name__)
# With more, the ranks gain more from DDP, which exchanges during the backward pass, than from saving launches.
MOST_WEIGHTS_WITHOUT_DDP = 64e6


def replays(plan: Plan, workload: Workload, denoiser: Denoiser, objective: Objective, has_callbacks: bool) -> bool:
    """A replay runs no Python, so only its author can tell whether someone else's code still does its work."""
    if plan.cuda_graphs is False or not workload.on_gpu:
        return False
    if type(objective) is not Denoising:
        if plan.cuda_graphs:
            logger.warning("Your objective's Python must run at every step, so this run uses no CUDA graphs.")
        return False
    if plan.cuda_graphs:
        return True
    if plan.model.kind == "custom" or has_callbacks:
        logger.info("If your code leaves the step's kernels the same each time, --cuda-graphs makes it faster.")
        return False
    if plan.model.checkpointing:  # memory is short, and a graph would keep the step's
        return False
    return workload.ranks == 1 or sum(weight.numel() for weight in denoiser.parameters()) <= MOST_WEIGHTS_WITHOUT_DDP
