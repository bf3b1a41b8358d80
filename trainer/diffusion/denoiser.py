"""The one function that losses, samplers, guidance and evaluation are written against."""

import torch
from torch import Tensor, nn

from trainer.diffusion.processes import Process


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


class Denoiser(nn.Module):
    """Estimates the clean image from clean + σ·noise. Only the network runs in `dtype`; all else is float32."""

    def __init__(self, network: nn.Module, process: Process, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.network, self.process, self.dtype = network, process, dtype

    def forward(self, noisy: Tensor, sigma: Tensor, condition: Tensor) -> Tensor:
        # noisy: (B, C, H, W); sigma: (B,); condition: (B, K), all zero for "no class, not augmented"
        time = self.process.time(sigma)

        def predict(x: Tensor) -> Tensor:
            with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32):
                return self.network(x.contiguous(memory_format=torch.channels_last), time, condition).float()

        with torch.autocast(noisy.device.type, enabled=False):
            return self.process.estimate(noisy, per_image(sigma), predict)
