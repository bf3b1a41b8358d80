"""Random crops of large images.

A set stores the patches that cover each image, so that it has rows of one size like any other. A crop is a patch that
has slid towards its neighbours. Only training patches are neighbours, so no crop touches a held-out pixel.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trainer.data.ranges import Levels

FIRST = "/0_0"


def patch_name(image: str, top: int, left: int) -> str:
    return f"{image}/{top}_{left}"


def places_of(names: Iterable[str]) -> np.ndarray:
    """(N, 3): the number of each patch's image, its top and its left. The names come in the order of their set."""

    def places() -> Iterator[tuple[int, int, int]]:
        number, last = 0, ("", 0, 0)
        for name in names:
            image, _, corner = name.rpartition("/")
            top, left = map(int, corner.split("_"))
            number += image != last[0] or (top, left) <= last[1:]  # two sources can share a name
            last = image, top, left
            yield number, top, left

    return np.fromiter(places(), (np.int64, 3))


@dataclass(frozen=True)
class Neighbours:
    """For each example, the patches that it can slide towards."""

    rows: np.ndarray
    """(N, 3, 3): their rows in the set, with its own in the middle; -1 where there is none."""
    gaps: np.ndarray
    """(N, 2, 3): down and across, the distance to the one before, 0, and to the one after."""

    @classmethod
    def of(cls, names: Iterable[str], rows: np.ndarray, size: tuple[int, int]) -> "Neighbours":
        places, count = places_of(names), len(rows)
        # One more entry, so that the neighbour of a missing neighbour is missing too.
        steps = np.full((2, 3, count + 1), -1)
        steps[:, 1, :-1] = np.arange(count)
        gaps = np.zeros((count, 2, 3), np.int32)
        for axis, side in enumerate(size):
            lines = places[:, [0, 2 - axis, 1 + axis]]
            order = np.lexsort(lines.T[::-1])
            change = np.diff(lines[order], axis=0)
            touches = ~change[:, :2].any(axis=1) & (change[:, 2] <= side)
            before, after = order[:-1][touches], order[1:][touches]
            steps[axis, 0, after], steps[axis, 2, before] = before, after
            gaps[after, axis, 0] = gaps[before, axis, 2] = change[touches, 2]
        around = steps[1].T[steps[0, :, :-1].T]
        return cls(np.append(rows, -1)[around], gaps)

    def __getitem__(self, indices: np.ndarray | slice) -> "Neighbours":
        return Neighbours(self.rows[indices], self.gaps[indices])

    def overlaps(self, size: tuple[int, int]) -> np.ndarray:
        """Which patches share pixels with a neighbour."""
        return np.count_nonzero((self.gaps > 0) & (self.gaps < np.array(size)[:, None]), axis=(1, 2)) > 0

    def joined(self, array: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each patch with its neighbours in these directions, (N, 2H, 2W, C), and how far a crop can move in that."""
        each, (height, width, channels) = np.arange(len(self.rows)), array.shape[1:]
        gaps = np.take_along_axis(self.gaps, 1 + directions[..., None], 2)[..., 0]
        canvas = np.zeros((len(each), 2 * height, 2 * width * channels), array.dtype)
        windows = sliding_window_view(canvas, (height, width * channels), (1, 2), writeable=True)
        for corner in np.ndindex(2, 2):
            down, across = (1 + np.where(corner, directions.clip(min=0), directions.clip(max=0))).T
            top, left = (gaps * corner).T
            windows[each, top, left * channels] = array[self.rows[each, down, across]].reshape(len(each), height, -1)
        return canvas.reshape(len(each), 2 * height, 2 * width, channels), gaps

    def possible(self, directions: np.ndarray) -> np.ndarray:
        """These directions (N, 2), turned back where there is no neighbour, or 0 where there is none either way."""
        for remedy in (-1, 0):
            is_open = np.take_along_axis(self.gaps, 1 + directions[..., None], 2)[..., 0] > 0
            directions = np.where(is_open, directions, remedy * directions)
        directions[self.rows[np.arange(len(directions)), *(1 + directions.T)] < 0, 1] = 0
        return directions

    def crops(self, array: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """`draws` are (N, 2), uniform from -1 to 1. Each patch slides up to half way to a neighbour."""
        if isinstance(array, Levels):  # scaled last, when a quarter of the values is left
            return Levels(self.crops(array.values, draws), array.range)[:]
        directions = self.possible(np.where(draws < 0, -1, 1))
        canvas, gaps = self.joined(array, directions)
        slide = np.rint(np.abs(draws) * gaps / 2).astype(np.int64)
        return windows_at(canvas, np.where(directions < 0, gaps - slide, slide))


def windows_at(canvas: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """From each image of `Neighbours.joined`, the crop with this top and left."""
    count, height, width, channels = len(canvas), canvas.shape[1] // 2, canvas.shape[2] // 2, canvas.shape[3]
    windows = sliding_window_view(canvas.reshape(count, 2 * height, -1), (height, width * channels), (1, 2))
    return windows[np.arange(count), corners[:, 0], corners[:, 1] * channels].reshape(count, height, width, channels)


def with_overlaps(
    candidates: Iterable[int], wanted: int, names: Iterable[str], labels: np.ndarray, size: tuple[int, int]
) -> Iterator[int]:
    """The first candidates, each with the patches that overlap it, until there are enough. No class is left empty."""
    near, left = Neighbours.of(names, np.arange(len(labels)), size), np.bincount(labels + 1)
    held: set[int] = set()
    for row in candidates:
        if len(held) >= wanted:
            return
        down, across = near.gaps[row] < np.array(size)[:, None]
        group = set(near.rows[row][down[:, None] & across].tolist()) - held - {-1}
        if len(group) < left[labels[row] + 1]:
            left[labels[row] + 1] -= len(group)
            held |= group
            yield from group
