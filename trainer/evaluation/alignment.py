"""Nearest images once a shift, a zoom, a mirroring and a change of colours have been undone.

A coarse search compares many views of each query with every image, in grey. The best few are then aligned exactly, by
Gauss-Newton steps (Baker and Matthews 2004, the inverse compositional form).
"""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.data.batches import Examples
from trainer.data.neighbours import chunks, shrunk, thumbnails

# Coordinates run from -1 to 1, so these shifts reach an eighth of the side.
SHIFTS, ZOOMS = (-0.25, -0.125, 0.0, 0.125, 0.25), (0.88, 1.0, 1.14)
MOST_SHIFT, MOST_ZOOM = 0.32, 1.25
VIEWS = torch.tensor(list(product((1.0, -1.0), ZOOMS, SHIFTS, SHIFTS)))
"""Each is a mirroring, a zoom, and a shift to the right and down."""
COARSE_SIDE, SKETCH_SIDE, INNER_SHARE, REFINEMENTS = 16, 8, 0.75, 4
LEAST_SIDE = 12  # with fewer pixels, anything can be fitted to anything
VALUES_AT_ONCE, SKETCHES_AT_ONCE = {"cpu": 2**21, "cuda": 2**27}, 4096


def as_floats(pixels: Tensor, device: torch.device | str) -> Tensor:
    return pixels.to(device).permute(0, 3, 1, 2).contiguous() / 255


def lattice(height: int, width: int, share: float, device: torch.device) -> Tensor:
    """(height, width, 2): the x and y of pixel centres, over the middle `share` of an image."""
    y, x = (share * ((2 * torch.arange(side, device=device) + 1) / side - 1) for side in (height, width))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)


def moved(points: Tensor, views: Tensor) -> Tensor:
    """(views, height, width, 2): where each view takes the points from."""
    mirror, zoom, right, down = views[:, :, None, None].unbind(1)
    return torch.stack([mirror * (zoom * points[..., 0] + right), zoom * points[..., 1] + down], dim=-1)


def read_at(images: Tensor, points: Tensor, mode: str = "bilinear") -> Tensor:
    return F.grid_sample(images, points, mode, padding_mode="border", align_corners=False)


def standardised(vectors: Tensor) -> Tensor:
    return F.normalize(vectors - vectors.mean(-1, keepdim=True), dim=-1, eps=1e-3)


def sketches(images: Tensor, views: Tensor) -> Tensor:
    """(images, views, values), whose products are correlations. The channels' mean ignores a turn of the hues."""
    grey = F.interpolate(images.mean(1)[None], (COARSE_SIDE, COARSE_SIDE), mode="area")
    points = moved(lattice(SKETCH_SIDE, SKETCH_SIDE, INNER_SHARE, images.device), views).flatten(0, 1)
    return standardised(read_at(softened(grey), points[None]).view(len(images), len(views), -1))


def softened(images: Tensor) -> Tensor:
    """Without the finest detail, which resampling changes."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + 2 * padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16


def refined(queries: Tensor, targets: Tensor, views: Tensor) -> Tensor:
    """For pairs of grey images, the view of each query that fits its target best, starting from `views`."""
    height, width = targets.shape[2:]
    top, left = (round(side * (1 - INNER_SHARE) / 2) for side in (height, width))
    points = lattice(height, width, 1, targets.device)[top:-top, left:-left]

    def inner(down: int = 0, right: int = 0) -> Tensor:
        return targets[:, 0, top + down : height - top + down, left + right : width - left + right].flatten(1)

    target, scale = standardised(inner()), (inner() - inner().mean(1, keepdim=True)).norm(dim=1).clamp(min=1e-3)
    across, along = (inner(0, 1) - inner(0, -1)) * width / 4, (inner(1, 0) - inner(-1, 0)) * height / 4
    x, y = points.flatten(0, 1).unbind(1)
    slopes = torch.stack([across * x + along * y, across, along], dim=1) / scale[:, None, None]
    solver = torch.linalg.inv_ex(slopes @ slopes.mT + 0.1 * torch.eye(3, device=targets.device)).inverse @ slopes
    for _ in range(REFINEMENTS):
        difference = standardised(read_at(queries, moved(points, views)).flatten(1)) - target
        change = views[:, 1:2] * (solver * difference[:, None]).sum(2)
        zoom, shifts = (views[:, 1:] - change).split([1, 2], dim=1)
        views = torch.cat(
            [views[:, :1], zoom.clamp(1 / MOST_ZOOM, MOST_ZOOM), shifts.clamp(-MOST_SHIFT, MOST_SHIFT)], 1
        )
    return views


def unexplained(queries: Tensor, targets: Tensor, views: Tensor) -> Tensor:
    """The share of each view's spread that no linear map of its target's colours gives, where the two overlap."""
    height, width = targets.shape[2:]
    # The outermost pixels are mixed with whatever filled the space that a shift left.
    points, targets = moved(lattice(height, width, 1, targets.device)[1:-1, 1:-1], views), targets[..., 1:-1, 1:-1]
    inside = ((points[..., 0].abs() <= 1 - 2 / width) & (points[..., 1].abs() <= 1 - 2 / height)).flatten(1)
    both = torch.cat([read_at(queries, points, "bicubic"), targets], dim=1).flatten(2) * inside[:, None]
    both = both - both.sum(2, keepdim=True) / inside.sum(1)[:, None, None] * inside[:, None]
    channels, products = targets.shape[1], both @ both.mT
    own, shared = products[:, :channels, :channels], products[:, channels:, :channels]
    steadied = products[:, channels:, channels:] + 1e-2 * torch.eye(channels, device=targets.device)
    explained = (shared * torch.linalg.solve_ex(steadied, shared).result).sum((1, 2))
    return (1 - explained / own.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-6)).clamp(0, 1).sqrt()


class AlignedSearch:
    """Keeps a sketch of each image, 256 bytes, so that a search reads only the few images that it aligns."""

    def __init__(self, images: Examples, side: int, device: torch.device | str, interrupt: Callable[[], None]) -> None:
        self.images, self.side, self.interrupt = images, side, interrupt
        self.device = device if torch.device(device).type == "cuda" else "cpu"  # Apple's GPU lacks some operators
        self.views, self.room = VIEWS.to(self.device), VALUES_AT_ONCE[torch.device(self.device).type]
        self.sketches = torch.cat([self.upright(self.read(chunk)).cpu() for chunk in chunks(images)])

    def read(self, indices: np.ndarray | slice) -> Tensor:
        self.interrupt()
        return as_floats(thumbnails(self.images.gather(indices), self.side), self.device)

    def upright(self, images: Tensor) -> Tensor:
        return sketches(images, images.new_tensor([[1, 1, 0, 0]]))[:, 0]

    def shortlists(self, seen: Tensor, own: Tensor, count: int) -> Tensor:
        """For each query, the indices of the images whose sketches are most like any of its views."""
        best = seen.new_empty(len(seen), 0)
        found = best.long()
        for start in range(0, len(self.sketches), SKETCHES_AT_ONCE):
            self.interrupt()
            others = self.sketches[start : start + SKETCHES_AT_ONCE].to(self.device)
            indices = start + torch.arange(len(others), device=self.device)
            parts = seen.split(max(1, self.room // (len(VIEWS) * len(others))))
            alike = torch.cat([(part @ others.T).amax(1) for part in parts]).masked_fill(own[:, None] == indices, -2)
            best, kept = torch.cat([best, alike], dim=1).topk(min(count, best.shape[1] + len(others)))
            found = torch.cat([found, indices.expand(len(seen), -1)], dim=1).gather(1, kept)
        return found

    def nearest(self, queries: Examples, count: int, itself: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """As `neighbours.nearest`, with distances from 0 to 1. `itself` is each query's own index in the set, or -1."""
        images = as_floats(shrunk(queries, self.side).gather(), self.device)
        own = torch.from_numpy(np.full(len(queries), -1) if itself is None else itself).to(self.device)
        found = self.shortlists(seen := sketches(images, self.views), own, count)
        distances, codes, size = [], [], max(1, self.room // (4 * found.shape[1] * images[0].numel()))
        for part, views, indices in zip(softened(images).split(size), seen.split(size), found.split(size), strict=True):
            targets = self.read(indices.flatten().cpu().numpy())
            start = (self.upright(targets).view(*indices.shape, -1) @ views.mT).argmax(2).flatten()
            pairs = part.repeat_interleave(indices.shape[1], dim=0), softened(targets)
            chosen = refined(pairs[0].mean(1, keepdim=True), pairs[1].mean(1, keepdim=True), self.views[start])
            distances.append(unexplained(*pairs, chosen).view_as(indices))
            codes.append(2 * indices + (chosen[:, 0] < 0).view_as(indices))
        ranked, order = torch.cat(distances).masked_fill(found == own[:, None], 1).sort(dim=1)
        return ranked.cpu(), torch.cat(codes).gather(1, order).cpu()
