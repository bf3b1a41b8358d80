"""A sampler as a table of numbers, found by running it on basis vectors, so that its logic stays in one place.

Between two calls of the denoiser, each sampler does x' = a·x + b·D + c·D₀ + d·ε. D is this call's estimate, D₀ the
last one's, and ε fresh noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.diffusion.samplers import SAMPLERS
from trainer.errors import UserError

TOLERANCE = 1e-9


@dataclass(frozen=True)
class Recurrence:
    """With one row for each call of the denoiser."""

    sigmas: np.ndarray
    weights: np.ndarray
    """(calls, 4): a, b, c and d."""
    draws: np.ndarray
    """Which of a sample's draws of noise ε is. Draw 0 is the start, and stands here where d is 0."""

    @property
    def draw_count(self) -> int:
        return int(self.draws.max()) + 1


def recurrence_of(sampler: str, sigmas: Sequence[float]) -> Recurrence:
    # The start has a vector of its own, and so have each step's noise and its one or two estimates.
    basis = iter(torch.eye(3 * len(sigmas), dtype=torch.float64))
    start = next(basis)
    noises, estimates, states, levels, draws = [start], [torch.zeros_like(start)], [], [], []

    def denoise(x: Tensor, sigma: float) -> Tensor:
        states.append(x)
        levels.append(sigma)
        draws.append(0)
        estimates.append(next(basis))
        return estimates[-1]

    def fresh_noise() -> Tensor:
        draws[-1] = len(noises)
        noises.append(next(basis))
        return noises[-1]

    *_, last = SAMPLERS[sampler](denoise, start, sigmas, fresh_noise)
    weights = []
    for call, (x, following) in enumerate(zip(states, [*states[1:], last], strict=True)):
        terms = torch.stack([x, estimates[call + 1], estimates[call], noises[draws[call]] * (draws[call] > 0)], dim=1)
        weights.append(np.linalg.lstsq(terms.numpy(), following.numpy())[0])
        if np.abs(terms.numpy() @ weights[-1] - following.numpy()).max() > TOLERANCE:
            raise UserError(f"the sampler {sampler} cannot be exported to ONNX")
    is_noisy = np.abs(weights)[:, 3] > TOLERANCE
    return Recurrence(np.array(levels, np.float32), np.array(weights, np.float32), np.where(is_noisy, draws, 0))
