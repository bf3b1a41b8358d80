"""The one function that losses, samplers, guidance and evaluation are written against."""

import torch
from torch import Tensor, nn

from trainer.diffusion.attribute_tokens import AttributeTokens
from trainer.diffusion.condition import Condition, parts_of
from trainer.diffusion.linear_estimate import LinearEstimate
from trainer.diffusion.processes import Process


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


class Denoiser(nn.Module):
    """Estimates the clean image from clean + σ·noise. Only the network runs in `dtype`; all else is float32.

    Given an image, the process models only what the `linear` estimate from that image misses.
    """

    attribute_rows: Tensor
    """If the model has attributes: a sample of how the data combines them. It travels with the weights."""

    def __init__(
        self,
        network: nn.Module,
        process: Process,
        dtype: torch.dtype = torch.float32,
        linear: LinearEstimate | None = None,
        fills_holes: bool = False,
        attributes: AttributeTokens | None = None,
    ) -> None:
        super().__init__()
        self.network, self.process, self.dtype = network, process, dtype
        self.linear, self.fills_holes, self.attributes = linear, fills_holes, attributes

    def fit(self, clean: Tensor, image: Tensor | None = None) -> None:
        """Learns what it needs to know of the data from a sample of it."""
        if self.linear and image is not None:
            self.linear.fit(image, clean)
            clean = clean - self.linear(image)
        self.process.fit(clean)

    def pure_noise(self, noise: Tensor, sigma: float, condition: Condition) -> Tensor:
        """Where sampling starts."""
        x = self.process.pure_noise(noise, noise.new_tensor(sigma))
        return x + self.linear(parts_of(condition).image) if self.linear else x

    def forward(self, noisy: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        # noisy: (B, C, H, W); sigma: (B,)
        time, (vector, image, tokens) = self.process.time(sigma), parts_of(condition)
        if self.attributes:
            vector, tokens = self.attributes(vector, tokens)
        text = {} if tokens is None else {"tokens": tokens}

        def predict(x: Tensor) -> Tensor:
            x = x if image is None else torch.cat([x, image], dim=1)
            with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32):
                return self.network(x.contiguous(memory_format=torch.channels_last), time, vector, **text).float()

        with torch.autocast(noisy.device.type, enabled=False):
            if self.linear is None or image is None:
                return self.process.estimate(noisy, per_image(sigma), predict)
            start = self.linear(image)
            estimate = start + self.process.estimate(noisy - start, per_image(sigma), predict)
            return torch.where(image[:, -1:] > 0, estimate, image[:, :-1]) if self.fills_holes else estimate
