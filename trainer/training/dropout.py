"""Dropout that follows from each image's own key, so that it is the same however the batch is split."""

import torch
from torch import Tensor, nn


def hashed_bytes(keys: Tensor, start: Tensor, count: int) -> Tensor:
    """(B, count) pseudo-random bytes. Every product stays within 63 bits."""
    x = keys[:, None] + (torch.arange(count, device=keys.device) + start) * 0x61C88647
    for _ in range(2):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> 16)) * 0x45D9F3B
    return ((x >> 24) & 0xFF).to(torch.uint8)


class DropoutKeys:
    """Shared by all of a network's dropout layers, and set before each pass."""

    current: Tensor | None = None

    def set(self, keys: Tensor) -> None:
        # In place: a CUDA graph reads it where it was when the graph was recorded.
        self.current = keys.clone() if self.current is None else self.current.copy_(keys)


class KeyedDropout(nn.Module):
    start: Tensor
    dropped: Tensor

    def __init__(self, probability: float, keys: DropoutKeys, layer: int) -> None:
        super().__init__()
        self.keys = keys
        # Tensors, because the compiler would fold a start into the GPU's 32-bit index arithmetic, and would compile
        # again for each new rate.
        self.register_buffer("start", torch.tensor(layer * 2**20), persistent=False)
        self.register_buffer("dropped", torch.tensor(0), persistent=False)
        self.set_rate(probability)

    def set_rate(self, probability: float) -> None:
        self.is_on = probability > 0
        self.dropped.fill_(min(255, max(int(self.is_on), round(256 * probability))))

    def forward(self, x: Tensor) -> Tensor:
        # Compiled, it drops nothing at a rate of 0, and so needs no second graph when the rate rises.
        if not (self.training and (torch.compiler.is_compiling() or self.is_on)):
            return x
        keys, gain = self.keys.current, 256 / (256 - self.dropped)
        if keys is None or x.ndim < 2 or len(x) != len(keys):
            return x * ((torch.rand_like(x) >= self.dropped / 256).to(x.dtype) * gain)
        # A byte per channel plus a byte per position, wrapping around, is uniform and pairwise independent: it has
        # the variance of ordinary dropout at a fraction of the hashing.
        channels, positions = x.shape[1], x[0, 0].numel()
        both = hashed_bytes(keys, self.start, channels + positions)
        by_channel, by_position = both[:, :channels], both[:, channels:]
        if x.stride(1) == 1:
            draws = (by_position[:, :, None] + by_channel[:, None]).mT
        else:
            draws = by_channel[:, :, None] + by_position[:, None]
        return x * ((draws.view(x.shape) >= self.dropped).to(x.dtype) * gain)


def use_keyed_dropout(network: nn.Module) -> DropoutKeys:
    """Replaces every nn.Dropout, in our networks and in other people's."""
    keys = DropoutKeys()
    for layer, (name, module) in enumerate(list(network.named_modules(remove_duplicate=False))):
        if isinstance(module, nn.Dropout) and module.p > 0:
            network.set_submodule(name, KeyedDropout(module.p, keys, layer))
    return keys


def set_dropout_rate(network: nn.Module, probability: float) -> None:
    for module in network.modules():
        if isinstance(module, KeyedDropout):
            module.set_rate(probability)
