"""Which images a new run trains on, and which it holds out."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from trainer.data.batches import Examples
from trainer.data.image_set import ImageSet
from trainer.data.neighbours import nearest, twin_distance
from trainer.errors import UserError

HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 256
FEWEST_TO_HOLD_OUT_FROM, MOST_FROM_OWN_SOURCE = 40, 1024
TWIN_SIDE, ROUNDING = 16, 0.02


@dataclass(frozen=True)
class Part:
    """Rows of an image set, with labels that index the run's classes."""

    rows: np.ndarray
    labels: np.ndarray

    def of(self, images: ImageSet) -> Examples:
        return Examples(images.pixels, self.rows, self.labels)


@dataclass(frozen=True)
class Selection:
    classes: tuple[str, ...]
    train: Part
    held_out: Part
    """Rows of the held-out source, if the run has one of its own."""


def fingerprint_of(hashes: np.ndarray, labels: np.ndarray) -> str:
    return hashlib.sha256(hashes.tobytes() + labels.tobytes()).hexdigest()


def default_held_out(images: int) -> int:
    """A tiny set needs every image, and a figure from one or two would mean nothing."""
    return 0 if images < FEWEST_TO_HOLD_OUT_FROM else int(np.clip(images * HELD_OUT_SHARE, 4, MOST_HELD_OUT))


def relabelled(images: ImageSet, rows: np.ndarray, classes: tuple[str, ...]) -> np.ndarray:
    index = {name: position for position, name in enumerate(classes)}
    return np.array([*(index.get(name, -1) for name in images.classes), -1])[images.labels[rows]]


def select(images: ImageSet, held_images: ImageSet, count: int | None) -> Selection:
    """No held-out image has a twin among the training images: a copy, a mirror image, or one saved again."""
    rows, is_own_source = np.arange(len(images)), held_images is not images
    # Ordered by content hash, the choice is random, yet the same for every seed and path.
    candidates = leaving_each_class(np.argsort(held_images.ids, kind="stable"), held_images.labels)
    wanted = MOST_FROM_OWN_SOURCE if is_own_source else default_held_out(len(images)) if count is None else count
    if count is None and not is_own_source:
        candidates = candidates[: 8 * wanted]  # a set that is all twins is not worth searching to its end
    held = np.sort(np.fromiter(islice(without_twins(candidates, held_images, images, wanted), wanted), np.int64))
    if is_own_source and not len(held):
        raise UserError("every image of --held-out is a training image too")
    if not is_own_source:
        if count and (count >= len(images) or count > len(held)):
            raise UserError(f"--held-out {count} is too many for {len(images)} images, of which some may be duplicates")
        rows = np.setdiff1d(rows, held)
    classes = images.classes
    return Selection(classes, Part(rows, images.labels[rows]), Part(held, relabelled(held_images, held, classes)))


def without_twins(candidates: np.ndarray, source: ImageSet, images: ImageSet, wanted: int) -> Iterator[int]:
    everything = Part(np.arange(len(images)), images.labels).of(images)
    twin, itself = twin_distance(everything, TWIN_SIDE), int(source is images)
    for start in range(0, len(candidates), size := min(2 * wanted, 1024)):
        rows = candidates[start : start + size]
        distances, _ = nearest(Part(rows, source.labels[rows]).of(source), everything, itself + 1, TWIN_SIDE)
        yield from rows[distances[:, -1].numpy() > twin + ROUNDING].tolist()


def leaving_each_class(candidates: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Moves one candidate of each class to the end, so that holding out does not empty a class."""
    _, from_end = np.unique(labels[candidates][::-1], return_index=True)
    spared = len(candidates) - 1 - from_end
    return np.concatenate([np.delete(candidates, spared), candidates[spared]])
