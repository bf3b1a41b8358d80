"""Drawing an image again, in part: from a lower noise level (Meng et al. 2022, "SDEdit"), or only in its holes."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.diffusion.samplers import Denoise, FreshNoise, Sampler

STEPS_REPEATED, REPEATS = 2, 4


def natural_variances(height: int, width: int, variance: float) -> Tensor:
    """Of the cosine frequencies of a photograph, which fall with the square of the frequency."""
    falling = 1 / (1 + torch.arange(height)[:, None] ** 2 + torch.arange(width) ** 2)
    return variance * falling / falling.mean()


def starting_sigma(strength: float, variances: Tensor, highest: float) -> float:
    """The level from which a Gaussian of these variances is drawn `strength` times as far away as from `highest`.

    Where a coefficient has the variance P, its mean squared distance is 2·P·σ² / (P + σ²).
    """
    sigmas = np.geomspace(1e-4, highest, 64).tolist()
    distances = np.sqrt([(variances * sigma**2 / (variances + sigma**2)).mean().item() for sigma in sigmas])
    return math.exp(np.interp(strength * distances[-1], distances, np.log(sigmas)))


def levels_from(sigma: float, sigmas: Sequence[float]) -> list[float]:
    """The end of a schedule, from `sigma` down, in as many steps as the whole. So no strength jumps from the next."""
    if sigma < 1.1 * sigmas[-2]:
        return [sigma, 0.0]
    rising, places = np.log(sigmas[-2::-1]), np.arange(len(sigmas) - 1)
    falling = np.linspace(np.interp(math.log(sigma), rising, places), 0, len(places))
    return [*np.exp(np.interp(falling, places, rising)).tolist(), 0.0]


def resampled(
    sampler: Sampler, denoise: Denoise, x: Tensor, sigmas: Sequence[float], fresh_noise: FreshNoise
) -> Iterator[Tensor]:
    """Takes every few steps again, so that holes come to agree with the rest (Lugmayr et al. 2022, "RePaint")."""
    for start in range(0, len(sigmas) - 1, STEPS_REPEATED):
        part = sigmas[start : start + STEPS_REPEATED + 1]
        for repeat in range(REPEATS):
            if repeat:
                x = x + math.sqrt(part[0] ** 2 - part[-1] ** 2) * fresh_noise()
            x = deque(sampler(denoise, x, part, fresh_noise), maxlen=1).pop()
        yield x


def smoothed_over(images: Tensor, known: Tensor) -> Tensor:
    """Where `known` is 0, the images get the colours around, from ever coarser means of what is known."""
    if max(images.shape[2:]) == 1:  # a test of the mask itself would not export to ONNX
        return images * known
    sums, shares = (F.avg_pool2d(each, 2, ceil_mode=True) for each in (images * known, known))
    coarse = smoothed_over(sums / shares.clamp(min=1e-6), (shares > 0).float())
    return torch.where(known > 0, images, F.interpolate(coarse, images.shape[2:], mode="bilinear"))
