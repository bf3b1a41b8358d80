"""Everything random in training, as a function of the seed and the position. No rank and no running RNG has a say."""

from enum import IntEnum
from functools import lru_cache

import numpy as np


class Purpose(IntEnum):
    """Keeps the streams of one seed apart."""

    ORDER, DRAWS, NOISE, SAMPLE, EVALUATION, GLOBAL, CALLBACKS = range(7)


def generator(seed: int, purpose: Purpose, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *position)))


def derived_seed(seed: int, purpose: Purpose, *position: int) -> int:
    return int(generator(seed, purpose, *position).integers(2**63))


@lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return generator(seed, Purpose.ORDER, epoch).permutation(count)


def images_at(seed: int, positions: np.ndarray, count: int) -> np.ndarray:
    """Which of `count` images lie at these positions of the endless stream. Batches run across the ends of epochs."""
    epochs, offsets = np.divmod(positions, count)
    images = np.empty_like(positions)
    for epoch in np.unique(epochs):
        images[epochs == epoch] = epoch_order(seed, int(epoch), count)[offsets[epochs == epoch]]
    return images


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """At most so many of range(count), from the first to the last."""
    return np.linspace(0, count - 1, min(most, count)).round().astype(np.int64)
