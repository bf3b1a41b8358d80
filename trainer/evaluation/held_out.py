"""Denoising error at fixed noise. It is the error of the clean-image estimate, so it compares across processes."""

import statistics

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from trainer.data.batches import Examples
from trainer.data.order import Purpose, generator
from trainer.sampling.conditions import condition_of, fixed_columns, unchanged
from trainer.sampling.pipeline import Pipeline

NOISE_LEVELS = (0.05, 0.12, 0.3, 0.8, 2.0, 5.0)


@torch.no_grad()
def denoising_error(
    pipeline: Pipeline, examples: Examples, sigma: float, weights: dict[str, Tensor] | None = None
) -> float:
    """The mean squared error, with pixels in [-1, 1]. The noise is the same in every run and at every step.

    Other `weights` go through the pipeline's modules, which leaves the compiled training model alone.
    """
    total, random = 0.0, generator(0, Purpose.EVALUATION, NOISE_LEVELS.index(sigma))
    for start in range(0, len(examples), pipeline.batch_size):
        part = np.arange(start, min(len(examples), start + pipeline.batch_size))
        columns = fixed_columns(pipeline.config, examples, part, pipeline.device)
        clean, image = unchanged(pipeline.config, examples, columns)
        noise = torch.from_numpy(random.standard_normal(clean.shape, dtype=np.float32)).to(pipeline.device)
        condition = condition_of(pipeline.config, pipeline.classes, columns, image)
        inputs = clean + sigma * noise, clean.new_full((len(clean),), sigma), condition
        estimate = functional_call(pipeline.denoiser, weights or {}, inputs)
        total += (pipeline.codec.limit(estimate) - clean).square().mean(dim=(1, 2, 3)).sum().item()
    return total / len(examples)


def overall(errors: dict[float, float]) -> float:
    """The geometric mean, so that each noise level counts the same."""
    return statistics.geometric_mean(max(error, 1e-12) for error in errors.values())
