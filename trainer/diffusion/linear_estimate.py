"""The best linear estimate of an image from the one that it is paired with."""

import math

import torch
from torch import Tensor, nn

from trainer.diffusion.wiener import cosine_basis

RIDGE = 1e-4  # weaker coefficients are little more than rounding, and must not be amplified


class LinearEstimate(nn.Module):
    """Least squares across the channels, for each ring of cosine frequencies. It sharpens, blurs and recolours.

    A ring shares one matrix, so that a few dozen large images are enough to fit it.
    """

    input_mean: Tensor
    mean: Tensor
    gains: Tensor
    rings: Tensor
    rows: Tensor
    columns: Tensor

    def __init__(self, inputs: int, shape: tuple[int, int, int]) -> None:
        super().__init__()
        channels, height, width = shape
        radii = torch.hypot(torch.arange(height)[:, None] / height, torch.arange(width) / width) * max(height, width)
        self.register_buffer("input_mean", torch.zeros(inputs, 1, 1))
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("gains", torch.zeros(math.ceil(2**0.5 * max(height, width)) + 1, inputs, channels))
        self.register_buffer("rings", radii.round().long(), persistent=False)
        self.register_buffer("rows", cosine_basis(height), persistent=False)
        self.register_buffer("columns", cosine_basis(width), persistent=False)

    def to_spectrum(self, images: Tensor) -> Tensor:
        return self.rows @ images @ self.columns.T

    def fit(self, inputs: Tensor, clean: Tensor) -> None:
        self.input_mean.copy_(inputs.mean(dim=(0, 2, 3)).view_as(self.input_mean))
        self.mean.copy_(clean.mean(dim=(0, 2, 3)).view_as(self.mean))
        x, y = self.to_spectrum(inputs - self.input_mean).double(), self.to_spectrum(clean - self.mean).double()
        for ring in self.rings.unique():
            xs, ys = (each[..., self.rings == ring].transpose(0, 1).flatten(1) for each in (x, y))
            covariance = xs @ xs.T / xs.shape[1] + RIDGE * torch.eye(len(xs))
            self.gains[ring] = torch.linalg.solve(covariance, xs @ ys.T / xs.shape[1])

    def forward(self, inputs: Tensor) -> Tensor:
        gains = self.gains[self.rings].permute(2, 3, 0, 1)  # (inputs, C, H, W)
        spectrum = (self.to_spectrum(inputs - self.input_mean)[:, :, None] * gains).sum(dim=1)
        return self.mean + self.rows.T @ spectrum @ self.columns
