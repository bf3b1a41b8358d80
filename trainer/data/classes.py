"""Arithmetic on labels, which index a run's classes and are -1 for an image without one."""

from collections.abc import Iterable, Sequence

import numpy as np

from trainer.data.order import evenly_spaced
from trainer.text import composed

MOST_GROWTH, ALWAYS_AFFORDABLE_ROWS = 8, 2**22


def labels_by_name(names: Iterable[str], classes: Sequence[str]) -> np.ndarray:
    """-1 for a name that is none of the classes. The Unicode forms of one name are equal."""
    places = {composed(name): index for index, name in enumerate(classes)}
    return np.array([places.get(composed(name), -1) for name in names], np.int64)


def relabelled(labels: np.ndarray, own: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """From labels of the classes `own` to those of `classes`, by name."""
    return np.append(labels_by_name(own, classes), -1)[labels]


def class_sizes(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(labels + 1, minlength=classes + 1)[1:]


def places_in_class(labels: np.ndarray) -> np.ndarray:
    """For each image, how many of its class come before it."""
    order, places = np.argsort(labels, kind="stable"), np.empty(len(labels), np.int64)
    places[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return places


def members(labels: np.ndarray) -> dict[int, np.ndarray]:
    """The indices of each label that occurs."""
    order = np.argsort(labels, kind="stable")
    found, starts = np.unique(labels[order], return_index=True)
    return dict(zip(found.tolist(), np.split(order, starts[1:]), strict=False))


def evenly_by_class(labels: np.ndarray, most: int, most_each: int) -> np.ndarray:
    """The indices of at most so many images, as many of each class as of any other where the class has them."""
    groups = members(labels).values()
    each = min(most_each, max(1, most // len(groups)))
    chosen = np.concatenate([group[evenly_spaced(len(group), each)] for group in groups])
    return chosen[evenly_spaced(len(chosen), most)]


def in_proportion(labels: np.ndarray, count: int) -> np.ndarray:
    """So many labels, each as often as it is among these."""
    return np.sort(labels)[((np.arange(count) + 0.5) * len(labels) / count).astype(np.int64)]


def balancing_repeats(labels: np.ndarray, classes: int) -> np.ndarray:
    """How often each image must be shown in an epoch for its class to be shown about as often as the largest.

    A long tail could make that list a thousand times as long as the set, so its length is bounded.
    """
    if not classes:
        return np.ones(len(labels), np.int64)
    sizes = class_sizes(labels, classes)
    target = min(sizes.max(), max(MOST_GROWTH * len(labels), ALWAYS_AFFORDABLE_ROWS) / classes)
    return np.append(np.round(target / sizes.clip(min=1)).clip(min=1), 1).astype(np.int64)[labels]
