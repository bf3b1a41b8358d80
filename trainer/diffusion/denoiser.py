"""The one function that losses, samplers, guidance and evaluation are written against."""

from typing import Literal

import torch
from torch import Tensor, nn

from trainer.diffusion.processes import Process


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


class Denoiser(nn.Module):
    """Estimates the clean image from clean + σ·noise. Only the network runs in reduced precision.

    The process is applied around `mean`, the data's mean image (or zero), so that an untrained network predicts it.
    """

    mean: Tensor

    def __init__(self, network: nn.Module, process: Process, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.network, self.process = network, process
        self.register_buffer("mean", torch.zeros(shape))

    def forward(self, noisy: Tensor, sigma: Tensor, condition: Tensor) -> Tensor:
        # noisy: (B, C, H, W); sigma: (B,); condition: (B, K), all zero for "no class, not augmented"
        c_skip, c_out, c_in = self.process.scalings(per_image(sigma))
        centred = noisy - self.mean
        scaled = (c_in * centred).contiguous(memory_format=torch.channels_last)
        output = self.network(scaled, self.process.time(sigma), condition)
        return self.mean + c_skip * centred + c_out * output.float()

    def pure_noise(self, noise: Tensor, sigma: float) -> Tensor:
        """Where sampling starts: the point at which the network sees exactly `noise`."""
        return self.mean + noise / self.process.scalings(torch.tensor(sigma)).c_in.item()


def denoising_loss(process: Process, estimate: Tensor, clean: Tensor, sigma: Tensor, norm: Literal["l1", "l2"]) -> Tensor:
    """The error of the network's own output: of the noise for DDPM, of the velocity for a flow, and so on."""
    error = (estimate - clean) / process.scalings(per_image(sigma)).c_out
    return (error.abs() if norm == "l1" else error.square()).mean()
