"""Laying samples out by class, and along their denoising."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL.Image import Image

from trainer.data.batches import Examples
from trainer.data.classes import members
from trainer.data.order import evenly_spaced
from trainer.data.pictures import save_picture
from trainer.data.sheets import class_sheet, sheet

COLUMNS, MOST_CLASS_ROWS, FEWEST_PER_CLASS = 8, 10, 4


def class_rows(count: int, classes: int) -> tuple[list[int], int]:
    """About `count` sample indices, and the columns that put each class on a row. Sample i is of class i % classes."""
    if not classes:
        return list(range(count)), COLUMNS
    rows = min(classes, MOST_CLASS_ROWS)
    columns = max(count // rows, min(count, FEWEST_PER_CLASS))
    return [row + classes * column for row in range(rows) for column in range(columns)], columns


def sample_sheet(samples: np.ndarray, indices: Sequence[int], columns: int, classes: Sequence[str]) -> Image:
    """Of samples that took each class in turn."""
    return class_sheet(samples, columns, [index % len(classes) if classes else -1 for index in indices], classes)


def sorted_sheet(images: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> Image:
    """Class by class, and each on a row of its own where they are equally many and that makes a fair shape."""
    order, sizes = np.argsort(labels, kind="stable"), {len(group) for group in members(labels).values()}
    columns = max(COLUMNS, round(len(images) ** 0.5))
    if len(sizes) == 1 and len(set(labels.tolist())) > 1 and FEWEST_PER_CLASS <= max(sizes) <= 2 * columns:
        columns = max(sizes)
    return class_sheet(images[order], columns, labels[order].tolist(), classes)


def real_sheet(examples: Examples, classes: Sequence[str], count: int = 32) -> Image:
    """The classes that a preview shows, however rare they are."""
    groups = [group for label, group in members(examples.labels).items() if label >= 0][:MOST_CLASS_ROWS]
    each = min(COLUMNS, max(count // len(groups), FEWEST_PER_CLASS)) if len(groups) > 1 else count
    chosen = [group[evenly_spaced(len(group), each)] for group in groups or [np.arange(len(examples))]]
    shown = examples.subset(np.concatenate(chosen))
    return sorted_sheet(shown.gather().numpy(), shown.labels, classes)


def save_trajectory(frames: np.ndarray, path: Path) -> None:
    """From (frames, N, H, W, C): an animation if the name ends in .gif, else a row of moments for each sample."""
    if path.suffix.lower() == ".gif":
        first, *rest = (sheet(frame, COLUMNS) for frame in frames)
        durations = [120] * len(rest) + [1500]
        save_picture(first, path, save_all=True, append_images=rest, duration=durations, loop=0, disposal=2)
    else:
        save_picture(sheet(np.concatenate(frames.swapaxes(0, 1)), columns=len(frames)), path)
