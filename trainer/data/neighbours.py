"""Nearest images by pixel distance between thumbnails, mirror images included. Memory does not grow with the set."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.data.batches import Examples

BYTES_PER_CHUNK = 2**24
TWIN_SHARE = 0.1
"""Images this much closer than two typical ones are one picture, saved twice."""


def thumbnails(pixels: Tensor, side: int) -> Tensor:
    size = min(pixels.shape[1], side), min(pixels.shape[2], side)
    return F.interpolate(pixels.permute(0, 3, 1, 2), size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)


def chunks(examples: Examples) -> list[slice]:
    size = int(np.clip(BYTES_PER_CHUNK // examples.array[0].nbytes, 1, 4096))
    return [slice(start, start + size) for start in range(0, len(examples), size)]


def shrunk(examples: Examples, side: int) -> Examples:
    """The thumbnails in memory, for whoever searches more than once."""
    array = np.concatenate([thumbnails(examples.gather(chunk), side).numpy() for chunk in chunks(examples)])
    return replace(examples, array=array, rows=np.arange(len(examples)))


def nearest(
    queries: Examples,
    among: Examples,
    count: int,
    side: int,
    device: torch.device | str = "cpu",
    interrupt: Callable[[], None] = lambda: None,
) -> tuple[Tensor, Tensor]:
    """Rising distances to each query's nearest images, and for each of those 2·index + mirrored."""
    upright = shrunk(queries, side).gather().to(device) / 255 - 0.5
    views = torch.stack([upright.flatten(1), upright.flip(2).flatten(1)])
    distances = views.new_empty(len(queries), 0)
    codes = distances.long()
    for chunk in chunks(among):
        interrupt()
        candidates = thumbnails(among.gather(chunk), side).to(device).flatten(1) / 255 - 0.5
        closer, mirrored = torch.cdist(views, candidates[None]).min(dim=0)
        distances = torch.cat([distances, closer], dim=1)
        codes = torch.cat([codes, 2 * (chunk.start + torch.arange(len(candidates), device=device)) + mirrored], dim=1)
        distances, kept = distances.topk(min(count, distances.shape[1]), largest=False)
        codes = codes.gather(1, kept)
    return distances.cpu(), codes.cpu()


def twin_distance(examples: Examples, side: int) -> float:
    vectors = shrunk(examples.spread(128), side).gather().flatten(1) / 255
    return TWIN_SHARE * F.pdist(vectors).median().item() if len(vectors) > 1 else 0.0
