"""Guidance: pushing an estimate away from a worse one."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainer.diffusion.condition import Condition, concatenated, emptied
from trainer.diffusion.processes import Process

Estimate = Callable[[Tensor, Tensor, Condition], Tensor]
# Above these quantiles of the training noise a guide narrows the variety, and below them it only adds grain.
GUIDED_QUANTILES = 0.22, 0.987


def guided_levels(process: Process, device: torch.device) -> list[float]:
    """The lowest and the highest σ at which a guide is used (Kynkäänniemi et al. 2024)."""
    return process.training_sigma(torch.tensor(GUIDED_QUANTILES, device=device)).tolist()


def guided_estimate(
    denoiser: Estimate,
    x: Tensor,
    sigma: float,
    condition: Condition,
    scale: float,
    guide: Estimate | None = None,
    guide_scale: float = 1,
) -> Tensor:
    """D + (scale − 1)·(D − D told nothing) + (guide_scale − 1)·(D − the guide's D). Each term takes a pass.

    The second is classifier-free guidance (Ho and Salimans 2022), and the third autoguidance (Karras et al. 2024).
    """
    sigmas = x.new_full(x.shape[:1], sigma)
    if scale == 1:
        estimate = guided = denoiser(x, sigmas, condition)
    else:
        conditions = concatenated(condition, emptied(condition))
        both = denoiser(torch.cat([x, x]), sigmas.repeat(2), conditions)
        estimate, unconditional = both[: x.shape[0]], both[x.shape[0] :]  # `chunk` and `len` do not export to ONNX
        guided = unconditional.lerp(estimate, scale)
    if guide is None or guide_scale == 1:
        return guided
    return guided + (guide_scale - 1) * (estimate - guide(x, sigmas, condition))
