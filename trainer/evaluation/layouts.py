"""Laying samples out by class, and along their denoising."""

from pathlib import Path

import numpy as np

from trainer.data.pictures import grid, save_picture

COLUMNS, MOST_CLASS_ROWS, FEWEST_PER_CLASS = 8, 10, 4


def class_rows(count: int, classes: int) -> tuple[list[int], int]:
    """About `count` sample indices, and the columns that put each class on a row. Sample i is of class i % classes."""
    if not classes:
        return list(range(count)), COLUMNS
    rows = min(classes, MOST_CLASS_ROWS)
    columns = max(count // rows, min(count, FEWEST_PER_CLASS))
    return [row + classes * column for row in range(rows) for column in range(columns)], columns


def save_trajectory(frames: np.ndarray, path: Path) -> None:
    """From (frames, N, H, W, C): an animation if the name ends in .gif, else a row of moments for each sample."""
    if path.suffix.lower() == ".gif":
        first, *rest = (grid(frame, COLUMNS) for frame in frames)
        durations = [120] * len(rest) + [1500]
        save_picture(first, path, save_all=True, append_images=rest, duration=durations, loop=0, disposal=2)
    else:
        save_picture(grid(np.concatenate(frames.swapaxes(0, 1)), columns=len(frames)), path)
