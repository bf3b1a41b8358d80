"""Which images a new run trains on, and which it holds out."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from trainer.data.batches import Examples
from trainer.data.classes import places_in_class, relabelled
from trainer.data.image_set import ImageSet
from trainer.data.patches import with_overlaps
from trainer.data.twins import TwinSearch
from trainer.errors import UserError

HELD_OUT_SHARE, FEWEST_HELD_OUT, MOST_HELD_OUT, MOST_SHARE_OF_CLASS = 0.05, 4, 256, 0.2
FEWEST_TO_HOLD_OUT_FROM, MOST_FROM_OWN_SOURCE = 40, 1024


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
    count = int(np.clip(images * HELD_OUT_SHARE, FEWEST_HELD_OUT, MOST_HELD_OUT))
    return count if images >= FEWEST_TO_HOLD_OUT_FROM else 0


def select(
    images: ImageSet, held_images: ImageSet, count: int | None, usable: tuple[np.ndarray, np.ndarray] | None = None
) -> Selection:
    """No held-out image has a twin among the training images: a copy, a mirror image, or one saved again.

    `usable` says which rows of the two sets may be taken at all.
    """
    is_usable, is_held_usable = usable or (np.ones(len(images), bool), np.ones(len(held_images), bool))
    rows, is_own_source = np.flatnonzero(is_usable), held_images is not images
    # Ordered by content hash, the choice is random, yet the same for every seed and path.
    candidates = np.argsort(held_images.ids, kind="stable")
    candidates = candidates[is_held_usable[candidates]]
    wanted = MOST_FROM_OWN_SOURCE if is_own_source else default_held_out(len(rows)) if count is None else count
    if not is_own_source:
        candidates, reserve = sparing_small_classes(candidates, images.labels)
        # A set that is all twins is not worth searching to its end.
        candidates = candidates[: 8 * wanted] if count is None else np.concatenate([candidates, reserve])
    unique = without_twins(candidates, held_images, images, wanted)
    chosen: Iterator[int] = islice(unique, wanted)
    if images.cut_from is not None and not is_own_source:
        chosen = with_overlaps(unique, wanted, images.names(), images.labels, images.values.shape[1:3])
    held = np.sort(np.fromiter(chosen, np.int64))
    if is_own_source and not len(held):
        raise UserError("every image of --held-out is a training image too. For a split of --data, pass split:NAME")
    if not is_own_source:
        if count and count > len(held):
            raise UserError(
                f"--held-out {count} is too many for {len(rows)} images: "
                f"only {len(held)} have no duplicate and are not the last of their class"
            )
        rows = np.setdiff1d(rows, held)
    classes = images.classes
    held_labels = relabelled(held_images.labels[held], held_images.classes, classes)
    return Selection(classes, Part(rows, images.labels[rows]), Part(held, held_labels))


def without_twins(candidates: np.ndarray, source: ImageSet, images: ImageSet, wanted: int) -> Iterator[int]:
    if not len(candidates):
        return
    search = TwinSearch(Part(np.arange(len(images)), images.labels).of(images))
    for start in range(0, len(candidates), size := max(2 * wanted, 256)):
        rows = candidates[start : start + size]
        yield from rows[~search.has_twin(Part(rows, source.labels[rows]).of(source))].tolist()


def sparing_small_classes(candidates: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those that their class can spare, and a reserve for a count that needs more. A class's last image is neither."""
    own = labels[candidates]
    places, sizes = places_in_class(own) + 1, np.bincount(own + 1)[own + 1]
    is_spare, is_last = places <= np.maximum(FEWEST_HELD_OUT, MOST_SHARE_OF_CLASS * sizes), places == sizes
    return candidates[is_spare & ~is_last], candidates[~is_spare & ~is_last]
