"""Noise processes, all in one notation: x = clean + σ·noise (Karras et al. 2022, "EDM", table 1).

A process that also scales the signal, as DDPM and rectified flow do, folds that scale into `c_in`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Few-step schedules start no higher: the signal is gone by here, and a huge first step upsets second-order solvers.
HIGHEST_USEFUL_SIGMA = 160.0

Predict = Callable[[Tensor], Tensor]


class Scalings(NamedTuple):
    """The clean image is estimated as c_skip·x + c_out·network(c_in·x)."""

    c_skip: Tensor
    c_out: Tensor
    c_in: Tensor


class Process(nn.Module, ABC):
    """σ has the shape (B, 1, 1, 1) wherever it meets images."""

    views = 1
    """How many images of x's shape the network is given, stacked as channels."""

    def fit(self, clean: Tensor) -> None:
        """Learns what it needs to know of the data from a sample of it."""

    def estimate(self, noisy: Tensor, sigma: Tensor, predict: Predict) -> Tensor:
        c_skip, c_out, c_in = self.scalings(sigma)
        return c_skip * noisy + c_out * predict(c_in * noisy)

    def error(self, estimate: Tensor, clean: Tensor, sigma: Tensor) -> Tensor:
        """In the units of the network's own output: the noise for DDPM, the velocity for a flow. σ is (B,) here."""
        return (estimate - clean) / self.scalings(sigma.view(-1, 1, 1, 1)).c_out

    def pure_noise(self, noise: Tensor, sigma: Tensor) -> Tensor:
        """Where sampling starts: the point at which the network sees exactly `noise`."""
        return noise / self.scalings(sigma).c_in

    @abstractmethod
    def scalings(self, sigma: Tensor) -> Scalings: ...

    @abstractmethod
    def time(self, sigma: Tensor) -> Tensor:
        """What the network is told of σ. It spans about 1,000 in every process, so any network suits any process."""

    @abstractmethod
    def training_sigma(self, quantile: Tensor) -> Tensor:
        """The noise level at a quantile, in (0, 1), of the training distribution."""

    @abstractmethod
    def sampling_sigmas(self, steps: int, lowest: float | None = None) -> list[float]:
        """The falling noise levels that a sampler visits, then 0. Some processes let the last be chosen."""


def linear_betas(steps: int = 1000, first: float = 1e-4, last: float = 0.02) -> Tensor:
    """Ho et al. 2020, section 4."""
    return torch.linspace(first, last, steps, dtype=torch.float64)


def cosine_betas(steps: int = 1000, offset: float = 0.008) -> Tensor:
    """Nichol and Dhariwal 2021, equation 17."""
    progress = torch.linspace(0, 1, steps + 1, dtype=torch.float64)
    alpha_bar = torch.cos((progress + offset) / (1 + offset) * math.pi / 2) ** 2
    return (1 - alpha_bar[1:] / alpha_bar[:-1]).clamp(max=0.999)


class DDPM(Process):
    """Ho et al. 2020: the network sees √ᾱ·clean + √(1-ᾱ)·noise, so σ² = (1-ᾱ)/ᾱ.

    It predicts the noise, the clean image, or the velocity of Salimans and Ho 2022.
    """

    sigmas: Tensor

    def __init__(self, betas: Tensor, prediction: Literal["noise", "velocity", "clean"] = "noise") -> None:
        super().__init__()
        self.prediction = prediction
        alpha_bar = (1 - betas).cumprod(0)
        self.register_buffer("sigmas", ((1 - alpha_bar) / alpha_bar).sqrt().float(), persistent=False)

    def scalings(self, sigma: Tensor) -> Scalings:
        c_in, one = (1 + sigma**2).rsqrt(), torch.ones_like(sigma)
        if self.prediction == "velocity":
            return Scalings(c_in**2, -sigma * c_in, c_in)
        return Scalings(one, -sigma, c_in) if self.prediction == "noise" else Scalings(0 * one, one, c_in)

    def time(self, sigma: Tensor) -> Tensor:
        """The index of σ in the schedule, interpolated where σ lies between two steps."""
        above = torch.searchsorted(self.sigmas, sigma.contiguous()).clamp(1, len(self.sigmas) - 1)
        low, high = self.sigmas[above - 1], self.sigmas[above]
        return above - 1 + ((sigma - low) / (high - low)).clamp(0, 1)

    def training_sigma(self, quantile: Tensor) -> Tensor:
        return self.sigmas[(quantile * len(self.sigmas)).long().clamp(max=len(self.sigmas) - 1)]

    def sampling_sigmas(self, steps: int, lowest: float | None = None) -> list[float]:
        """Evenly spaced from the top: the "trailing" spacing of Lin et al. 2023."""
        sigmas = self.sigmas.tolist()
        if steps >= len(sigmas):
            return [*reversed(sigmas), 0.0]
        top = max(steps, sum(sigma <= HIGHEST_USEFUL_SIGMA for sigma in sigmas))
        return [*(sigmas[round(top * remaining / steps) - 1] for remaining in range(steps, 0, -1)), 0.0]


class LogNormalProcess(Process):
    """Trains at ln σ ~ N(noise_mean, noise_std²)."""

    def __init__(self, noise_mean: float, noise_std: float) -> None:
        super().__init__()
        self.noise_mean, self.noise_std = noise_mean, noise_std

    def training_sigma(self, quantile: Tensor) -> Tensor:
        if quantile.is_mps:  # which lacks ndtri
            return self.training_sigma(quantile.cpu()).to(quantile.device)
        return (self.noise_mean + self.noise_std * torch.special.ndtri(quantile.clamp(1e-6, 1 - 1e-6))).exp()


class EDM(LogNormalProcess):
    """Karras et al. 2022: the network's input and its target have unit variance at every noise level."""

    sigma_data: Tensor

    def __init__(self, noise_mean: float, noise_std: float) -> None:
        super().__init__(noise_mean, noise_std)
        self.register_buffer("sigma_data", torch.tensor(0.5))

    def fit(self, clean: Tensor) -> None:
        self.sigma_data.copy_(clean.square().mean().sqrt().clamp(min=0.05))

    def scalings(self, sigma: Tensor) -> Scalings:
        """Equation 7."""
        c_in = (sigma**2 + self.sigma_data**2).rsqrt()
        return Scalings((self.sigma_data * c_in) ** 2, sigma * self.sigma_data * c_in, c_in)

    def time(self, sigma: Tensor) -> Tensor:
        return 100 * sigma.log()

    def sampling_sigmas(self, steps: int, lowest: float | None = None) -> list[float]:
        """Equation 5, from the highest level that training reaches."""
        rho, lowest = 7, lowest or 0.005
        highest = max(1.0, math.exp(self.noise_mean + 3.3 * self.noise_std))
        ramp = torch.linspace(highest ** (1 / rho), lowest ** (1 / rho), steps, dtype=torch.float64)
        return F.pad(ramp**rho, (0, 1)).tolist()


class RectifiedFlow(LogNormalProcess):
    """Liu et al. 2022: the network sees (1-t)·clean + t·noise and predicts noise - clean, so σ = t/(1-t).

    A log-normal σ is the logit-normal t of Esser et al. 2024.
    """

    def scalings(self, sigma: Tensor) -> Scalings:
        signal = 1 / (1 + sigma)
        return Scalings(signal, -sigma * signal, signal)

    def time(self, sigma: Tensor) -> Tensor:
        return 1000 * sigma / (1 + sigma)

    def sampling_sigmas(self, steps: int, lowest: float | None = None) -> list[float]:
        """Even in t, shifted as the training distribution is."""
        shift = math.exp(self.noise_mean)
        t = torch.linspace(HIGHEST_USEFUL_SIGMA / (shift + HIGHEST_USEFUL_SIGMA), 0, steps + 1, dtype=torch.float64)
        return (shift * t / (1 - t)).tolist()
