"""Denoising error at fixed noise. It is the error of the clean-image estimate, so it compares across processes."""

import statistics
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trainer.data.batches import Examples
from trainer.data.order import Purpose, generator
from trainer.sampling.pipeline import Pipeline, condition_of

NOISE_LEVELS = (0.05, 0.12, 0.3, 0.8, 2.0, 5.0)


@torch.no_grad()
def denoising_errors(
    pipeline: Pipeline, examples: Examples, denoiser: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
) -> dict[float, float]:
    """Mean squared error by σ, with pixels in [-1, 1]. The noise is the same in every run and at every step."""
    denoiser = denoiser or pipeline.denoiser
    totals = dict.fromkeys(NOISE_LEVELS, 0.0)
    randoms = [generator(0, Purpose.EVALUATION, level) for level in range(len(NOISE_LEVELS))]
    for start in range(0, len(examples), pipeline.batch_size):
        part = slice(start, start + pipeline.batch_size)
        clean = examples.clean(examples.gather(part).to(pipeline.device))
        labels = torch.from_numpy(examples.labels[part]).to(pipeline.device)
        condition = condition_of(pipeline.config, pipeline.classes, labels)
        for sigma, random in zip(NOISE_LEVELS, randoms, strict=True):
            noise = torch.from_numpy(random.standard_normal(clean.shape, dtype=np.float32)).to(pipeline.device)
            estimate = denoiser(clean + sigma * noise, clean.new_full((len(clean),), sigma), condition)
            totals[sigma] += (pipeline.codec.limit(estimate) - clean).square().mean(dim=(1, 2, 3)).sum().item()
    return {sigma: total / len(examples) for sigma, total in totals.items()}


def overall(errors: dict[float, float]) -> float:
    """The geometric mean, so that each noise level counts the same."""
    return statistics.geometric_mean(max(error, 1e-12) for error in errors.values())
