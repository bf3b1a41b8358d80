"""A function of one size of image, applied to a canvas of any size (Bar-Tal et al. 2023, "MultiDiffusion")."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
import torch
from torch import Tensor

OVERLAP = 1 / 4  # of a window's side, at least
Pair = tuple[int, int]


def starts(length: int, side: int, grid: int, wraps: bool) -> list[int]:
    """Evenly spread, and each a multiple of `grid`, as `length` and `side` are."""
    step, span = max(1, math.floor(side // grid * (1 - OVERLAP))), (length if wraps else length - side) // grid
    count = max(2, math.ceil(span / step)) if wraps else math.ceil(span / step) + 1
    return [grid * round(start) for start in np.linspace(0, span, count, endpoint=not wraps)]


def bell(side: int, device: torch.device) -> Tensor:
    return torch.sin(math.pi * (torch.arange(side, device=device) + 0.5) / side) ** 2


@dataclass(frozen=True)
class Windows:
    """Measured in cells of what is diffused. An image of the canvas may have more pixels than cells, or fewer."""

    canvas: Pair
    size: Pair
    corners: list[Pair]
    batch: int
    """How many windows are worked on at a time."""

    @classmethod
    def covering(cls, canvas: Pair, size: Pair, grid: int, wraps: bool, batch: int) -> Self:
        """If it `wraps`, windows also lie across the edges, so that opposite ones join."""
        tops, lefts = (starts(length, side, grid, wraps) for length, side in zip(canvas, size, strict=True))
        return cls(canvas, size, [*product(tops, lefts)], batch)

    def places(self, corner: Pair, image: Tensor) -> Tensor:
        """(h, w): where a window's pixels lie in the flattened image."""
        rows, columns = (
            torch.arange(start * length // cells, (start + side) * length // cells, device=image.device) % length
            for start, side, cells, length in zip(corner, self.size, self.canvas, image.shape[2:], strict=True)
        )
        return rows[:, None] * image.shape[3] + columns

    def cut(self, image: Tensor, corners: list[Pair]) -> Tensor:
        """From (B, C, H, W), the whole batch at each corner in turn."""
        return torch.cat([image.flatten(2)[..., self.places(corner, image)] for corner in corners])

    def touching(self, holes: Tensor) -> Self:
        return replace(self, corners=[corner for corner in self.corners if self.cut(holes, [corner]).any()])

    def blended(self, function: Callable[..., Tensor], first: Tensor, *others: Tensor | None) -> Tensor:
        """The mean of `function` over the windows of these images, in which a window counts least at its edges."""
        images = [None if image is None else image.contiguous() for image in (first, *others)]
        total, weights, count = first.new_empty(0), first.new_empty(0), max(1, self.batch // len(first))
        for start in range(0, len(self.corners), count):
            corners = self.corners[start : start + count]
            results = function(*(None if image is None else self.cut(image, corners) for image in images))
            _, channels, height, width = results.shape
            if not start:
                size = self.canvas[0] * height // self.size[0], self.canvas[1] * width // self.size[1]
                total, weights = results.new_zeros(len(first), channels, *size), results.new_zeros(size)
            weight = bell(height, first.device)[:, None] * bell(width, first.device)
            for corner, result in zip(corners, results.split(len(first)), strict=True):
                places = self.places(corner, total).flatten()
                total.flatten(2).index_add_(2, places, (weight * result).flatten(2))
                weights.view(-1).index_add_(0, places, weight.flatten())
        return total.div_(weights.masked_fill_(weights == 0, 1))
