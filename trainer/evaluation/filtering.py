"""Drawing samples with the near-copies left out."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainer.evaluation.copies import CopySearch
from trainer.evaluation.measuring import chunk_size

MOST_ATTEMPTS = 20
ATTEMPT_STRIDE = 2**32
LEAST_SCORE = 0.75  # what a copier draws just above the threshold of a copy still looks like its original


class Drawn(NamedTuple):
    places: np.ndarray
    """Among the samples that were asked for."""
    indices: np.ndarray
    """Of their noise."""
    pixels: np.ndarray
    left_out: np.ndarray
    """The places whose sample was a copy."""


def without_copies(
    draw: Callable[[list[int]], np.ndarray], search: CopySearch, count: int, cycle: Sequence[int], batch: int
) -> Iterator[Drawn]:
    """A copy's place is drawn again with other noise and the same class, and in the end left empty.

    Samples take the labels of `cycle` in turn, so an index that is some whole cycles further on has the same class.
    """
    places, size = np.arange(count), chunk_size(search.training.array[0].nbytes, search, batch)
    for attempt in range(MOST_ATTEMPTS):
        copied = []
        for some in np.split(places, range(size, len(places), size)):
            indices = some + attempt * len(cycle) * ATTEMPT_STRIDE
            found = search.find(draw(indices.tolist()), np.take(cycle, some, mode="wrap"))
            copied.append(some[is_near := found.scores < LEAST_SCORE])
            yield Drawn(some[~is_near], indices[~is_near], found.samples[~is_near], left_out=copied[-1])
        if not len(places := np.concatenate(copied)):
            return
