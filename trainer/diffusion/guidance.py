"""Classifier-free guidance (Ho and Salimans 2022)."""

from collections.abc import Callable

import torch
from torch import Tensor


def guided_estimate(
    denoiser: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, sigma: float, condition: Tensor, scale: float
) -> Tensor:
    """Scale 1 is the conditional estimate; more pushes it away from the unconditional one, at twice the cost."""
    if scale == 1:
        return denoiser(x, x.new_full((len(x),), sigma), condition)
    conditions = torch.cat([condition, torch.zeros_like(condition)])
    conditional, unconditional = denoiser(torch.cat([x, x]), x.new_full((2 * len(x),), sigma), conditions).chunk(2)
    return unconditional.lerp(conditional, scale)
