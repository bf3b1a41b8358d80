"""The default process: EDM, with the best linear denoiser in place of its scalar skip connection.

Model the data as a Gaussian whose covariance is diagonal over cosine frequencies and principal colours. Its exact
denoiser is the Wiener filter, which shrinks a coefficient of variance P by P / (P + σ²). The network starts from that
estimate and learns only what a Gaussian cannot express. With one P for all coefficients this is EDM's skip.
"""

import math

import torch
from torch import Tensor

from trainer.diffusion.processes import EDM, Predict, Scalings

SMALLEST_VARIANCE = 1e-5  # about that of rounding to 8 bits


def cosine_basis(size: int) -> Tensor:
    """The orthonormal DCT-II, one frequency a row."""
    index = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi * index[:, None] * (index + 0.5) / size)
    return (basis / basis.norm(dim=1, keepdim=True)).float()


class Wiener(EDM):
    views = 2

    mean: Tensor
    variances: Tensor
    colours: Tensor
    rows: Tensor
    columns: Tensor

    def __init__(self, noise_mean: float, noise_std: float, shape: tuple[int, int, int]) -> None:
        super().__init__(noise_mean, noise_std)
        channels, height, width = shape
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("variances", torch.full(shape, 0.25))
        self.register_buffer("colours", torch.eye(channels))
        self.register_buffer("rows", cosine_basis(height), persistent=False)
        self.register_buffer("columns", cosine_basis(width), persistent=False)

    def to_spectrum(self, images: Tensor) -> Tensor:
        return self.rows @ (self.colours.T @ images.flatten(2)).view(images.shape) @ self.columns.T

    def from_spectrum(self, spectrum: Tensor) -> Tensor:
        return (self.colours @ (self.rows.T @ spectrum @ self.columns).flatten(2)).view(spectrum.shape)

    def fit(self, clean: Tensor) -> None:
        super().fit(clean)
        self.mean.copy_(clean.mean(dim=(0, 2, 3)).view_as(self.mean))
        centred = clean - self.mean
        pixels = centred.transpose(0, 1).flatten(1)
        self.colours.copy_(torch.linalg.eigh(pixels @ pixels.T / pixels.shape[1]).eigenvectors)
        self.variances.copy_(self.to_spectrum(centred).square().mean(0).clamp(min=SMALLEST_VARIANCE))

    def scalings(self, sigma: Tensor) -> Scalings:
        """c_out is the filter's expected error, so that the network's target has unit variance."""
        error = (self.variances * sigma**2 / (self.variances + sigma**2)).mean(dim=(-3, -2, -1), keepdim=True)
        return super().scalings(sigma)._replace(c_out=error.sqrt())

    def estimate(self, noisy: Tensor, sigma: Tensor, predict: Predict) -> Tensor:
        """The network sees the filter's estimate, and what the filter took for noise."""
        shrunk = self.to_spectrum(noisy - self.mean) * self.variances / (self.variances + sigma**2)
        filtered = self.mean + self.from_spectrum(shrunk)
        views = torch.cat([filtered / self.sigma_data, (noisy - filtered) / sigma], dim=1)
        return filtered + self.scalings(sigma).c_out * predict(views)

    def pure_noise(self, noise: Tensor, sigma: Tensor) -> Tensor:
        """A draw from the noisy Gaussian, which lets sampling start at a modest σ."""
        return self.mean + self.from_spectrum(self.to_spectrum(noise) * (self.variances + sigma**2).sqrt())
