"""Samplers. Each walks x down the noise levels and yields it after every step; the last level is 0.

In the equations, a step goes from σ down to σ', D is the estimate of the clean image at (x, σ), and ε is fresh noise.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

UNSEEN_SIGMA = 0.03  # about 4 levels of 255; weaker noise deserves few steps
Denoise = Callable[[Tensor, float], Tensor]
FreshNoise = Callable[[], Tensor]
Sampler = Callable[[Denoise, Tensor, Sequence[float], FreshNoise], Iterator[Tensor]]


def ddpm(
    denoise: Denoise, x: Tensor, sigmas: Sequence[float], fresh_noise: FreshNoise, eta: float = 1
) -> Iterator[Tensor]:
    """Ancestral sampling from the posterior (Ho et al. 2020, equations 6 and 7). The last step adds no noise.

    x' = D + (σ'/σ)^(1+η)·(x − D) + σ'·√(1 − (σ'/σ)^2η)·ε, with η = 1; a lower η replaces less of the noise
    """
    for sigma, lower in pairwise(sigmas):
        ratio = lower / sigma
        x = denoise(x, sigma).lerp(x, ratio ** (1 + eta)) + lower * math.sqrt(1 - ratio ** (2 * eta)) * fresh_noise()
        yield x


def ddim(denoise: Denoise, x: Tensor, sigmas: Sequence[float], fresh_noise: FreshNoise) -> Iterator[Tensor]:
    """Song et al. 2021 with η = 0, which is Euler's method in σ.

    x' = D + (σ'/σ)·(x − D)
    """
    for sigma, lower in pairwise(sigmas):
        x = denoise(x, sigma).lerp(x, lower / sigma)
        yield x


def heun(denoise: Denoise, x: Tensor, sigmas: Sequence[float], fresh_noise: FreshNoise) -> Iterator[Tensor]:
    """Karras et al. 2022, algorithm 1: two network calls a step. With e as DDIM's step and D' the estimate at (e, σ'):

    x' = e + (σ − σ')/(2σ')·(D' − D)
    """
    for sigma, lower in pairwise(sigmas):
        estimate = denoise(x, sigma)
        x = estimate.lerp(x, lower / sigma)
        if lower > 0:
            x = x + (sigma - lower) / (2 * lower) * (denoise(x, lower) - estimate)
        yield x


def extrapolating(denoise: Denoise, sigmas: Sequence[float]) -> Denoise:
    """The estimate at the middle of each step in ln σ, extrapolated from the last two (Lu et al. 2022, algorithm 2).

    D̃ = D + ln(σ/σ')/(2·ln(σ₀/σ))·(D − D₀), where the step before had D₀ at σ₀
    """
    next_level = dict(pairwise(sigmas))
    previous: tuple[Tensor, float] | None = None

    def midpoint_estimate(x: Tensor, sigma: float) -> Tensor:
        nonlocal previous
        earlier, lower, estimate = previous, next_level[sigma], denoise(x, sigma)
        previous = estimate, sigma
        if earlier is None or lower == 0:
            return estimate
        return estimate + math.log(sigma / lower) / (2 * math.log(earlier[1] / sigma)) * (estimate - earlier[0])

    return midpoint_estimate


def dpmpp_2m(denoise: Denoise, x: Tensor, sigmas: Sequence[float], fresh_noise: FreshNoise) -> Iterator[Tensor]:
    """DPM-Solver++ 2M: second order for one network call a step.

    x' = D̃ + (σ'/σ)·(x − D̃)
    """
    return ddim(extrapolating(denoise, sigmas), x, sigmas, fresh_noise)


def dpmpp_2m_sde(denoise: Denoise, x: Tensor, sigmas: Sequence[float], fresh_noise: FreshNoise) -> Iterator[Tensor]:
    """Its stochastic form, whose fresh noise washes out an imperfect network's earlier errors.

    x' = D̃ + (σ'/σ)²·(x − D̃) + σ'·√(1 − (σ'/σ)²)·ε
    """
    return ddpm(extrapolating(denoise, sigmas), x, sigmas, fresh_noise)


def dpmpp_2m_half(denoise: Denoise, x: Tensor, sigmas: Sequence[float], fresh_noise: FreshNoise) -> Iterator[Tensor]:
    """Halfway between the two, at η = ½. In few steps, replacing all of the noise leaves samples too smooth."""
    return ddpm(extrapolating(denoise, sigmas), x, sigmas, fresh_noise, eta=0.5)


def levels_visited(sampler: str, sigmas: Sequence[float]) -> list[float]:
    """`sigmas` are the process's own. The half sampler spaces as many evenly in ln(σ + `UNSEEN_SIGMA`)."""
    if SAMPLERS[sampler] is not dpmpp_2m_half:
        return list(sigmas)
    levels = np.geomspace(sigmas[0] + UNSEEN_SIGMA, sigmas[-2] + UNSEEN_SIGMA, len(sigmas) - 1) - UNSEEN_SIGMA
    return [*levels.tolist(), 0.0]


SAMPLERS: dict[str, Sampler] = {
    "ddpm": ddpm,
    "ddim": ddim,
    "heun": heun,
    "dpmpp-2m": dpmpp_2m,
    "dpmpp-2m-sde": dpmpp_2m_sde,
    "dpmpp-2m-half": dpmpp_2m_half,
}
