"""What lies between the space that a model diffuses in and images in [-1, 1]."""

from typing import Any

import torch
from torch import Tensor, nn


class Codec(nn.Module):
    """Pixels as they are. Subclasses put an encoder in front."""

    stride = 1

    def shape(self, channels: int, size: tuple[int, int]) -> tuple[int, int, int]:
        return channels, *size

    def limit(self, estimate: Tensor) -> Tensor:
        """Brings an estimate of the clean image into the range that data can have."""
        return estimate.clamp(-1, 1)

    def encode(self, images: Tensor) -> Tensor:
        return images

    def decode(self, x: Tensor) -> Tensor:
        return x


class Autoencoder(Codec):
    """Latents of a diffusers AutoencoderKL, scaled as its config says to about unit variance."""

    # A decoder's activations are far larger than the denoiser's, so it takes few pixels at a time.
    PIXELS_PER_PASS = 2**19

    def __init__(self, vae: Any, normalized: bool = True) -> None:
        """`normalized` applies the config's `latents_mean` and `latents_std`, if it has both, as diffusers does."""
        super().__init__()
        self.vae = vae.eval().requires_grad_(False).to(memory_format=torch.channels_last)
        self.stride = 2 ** (len(vae.config.block_out_channels) - 1)
        # Plain numbers, one in all or one for each channel: the cache of latents has their text in its key.
        self.scale: float | list[float] = vae.config.scaling_factor
        self.shift: float | list[float] = vae.config.shift_factor or 0.0
        if normalized and vae.config.latents_mean is not None and vae.config.latents_std is not None:
            self.scale = [vae.config.scaling_factor / std for std in vae.config.latents_std]
            self.shift = list(vae.config.latents_mean)

    def shape(self, channels: int, size: tuple[int, int]) -> tuple[int, int, int]:
        return self.vae.config.latent_channels, size[0] // self.stride, size[1] // self.stride

    def limit(self, estimate: Tensor) -> Tensor:
        return estimate

    def encode(self, images: Tensor) -> Tensor:
        parts = images.split(max(1, self.PIXELS_PER_PASS // images[0, 0].numel()))
        latents = torch.cat([self.vae.encode(part).latent_dist.mode() for part in parts])
        return (latents - per_channel(self.shift, latents)) * per_channel(self.scale, latents)

    def decode(self, x: Tensor) -> Tensor:
        parts = x.split(max(1, self.PIXELS_PER_PASS // (x[0, 0].numel() * self.stride**2)))
        scale, shift = per_channel(self.scale, x), per_channel(self.shift, x)
        return torch.cat([self.vae.decode(part / scale + shift).sample for part in parts])


def per_channel(values: float | list[float], like: Tensor) -> float | Tensor:
    return like.new_tensor(values).view(-1, 1, 1) if isinstance(values, list) else values
