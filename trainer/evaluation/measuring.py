"""Runs images through a feature network and the search for copies, a chunk at a time, sharing the work among ranks.

Chunks are the same at any rank count, so the result is too. No more pixels are held than one chunk's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from trainer.data.batches import Examples
from trainer.data.cache import cache_file, caching
from trainer.data.image_set import ImageSet
from trainer.evaluation.copies import MOST_IMAGES_IN_MEMORY, Copies, CopySearch
from trainer.evaluation.features import FeatureNetwork
from trainer.evaluation.fidelity import scores
from trainer.evaluation.scoring import Features
from trainer.ranks import Ranks
from trainer.storage.checkpoint import read_tensors, write_tensors

CHUNK, CHUNK_FOR_A_LARGE_SET, MOST_CHUNK_BYTES = 256, 2048, 2**28


def chunk_size(image_bytes: int, search: CopySearch | None = None, batch: int = 1) -> int:
    """A set that is not in memory is read again for each search, so those must be few."""
    is_large = search is not None and len(search.training) > MOST_IMAGES_IN_MEMORY
    size = min(CHUNK_FOR_A_LARGE_SET if is_large else CHUNK, max(1, MOST_CHUNK_BYTES // image_bytes))
    return batch * math.ceil(size / batch)


@dataclass
class Measured:
    features: Features = field(default_factory=Features)
    copies: list[Copies] = field(default_factory=list)
    """Without their pixels."""
    likeliest: list[Copies] = field(default_factory=list)
    fidelity: list[np.ndarray] = field(default_factory=list)


def measure(
    ranks: Ranks,
    draw: Callable[[np.ndarray], np.ndarray],
    indices: np.ndarray,
    labels: np.ndarray,
    network: FeatureNetwork | None,
    search: CopySearch | None,
    size: int,
    is_embedded: np.ndarray | None = None,
    truths: Examples | None = None,
) -> Measured:
    """`labels` and `is_embedded` have an entry for each of `indices`. By default all get their features.

    The images are compared with the `truths`, which they take in turn.
    """

    def work(chunk: Sequence[int]) -> tuple[Tensor | None, list[Copies], list[np.ndarray]]:
        pixels = draw(indices[chunk])
        embedded = pixels if is_embedded is None else pixels[is_embedded[chunk]]
        features = network.features(embedded) if network and len(embedded) else None
        found = search.find(pixels, labels[chunk]) if search else None
        fidelity = [scores(pixels, truths.gather(indices[chunk] % len(truths)).numpy())] if truths else []
        return features, [found.without_pixels(), found.likeliest()] if found else [], fidelity

    measured = Measured()
    for features, found, fidelity in ranks.mapped(work, len(indices), size, "Scoring"):
        measured.fidelity += fidelity
        if features is not None:
            measured.features.add(features)
        if found:
            measured.copies.append(found[0])
            measured.likeliest = [Copies.joined([*measured.likeliest, found[1]]).likeliest()]
    return measured


def cached_features(ranks: Ranks, network: FeatureNetwork, images: ImageSet, rows: np.ndarray) -> Features:
    if not len(rows):
        return Features()
    # The same files give other pixels at another size or framing, so the key is of the pixels and not of the files.
    framing = f"with sums {network.fingerprint} {images.folder.parent.name} {images.folder.name}"
    path = cache_file(
        "features", framing.encode(), images.looks[rows].tobytes(), np.array(images.range or ()).tobytes()
    )
    if cached := ranks.from_main(lambda: read_tensors(path) if path.exists() else None):
        return Features.from_tensors(cached)
    size = chunk_size(images.pixels[0].nbytes)
    features = measure(ranks, lambda some: np.asarray(images.pixels[some]), rows, rows, network, None, size).features
    if ranks.is_main:
        with caching(path) as partial:
            write_tensors(partial, features.tensors())
    return features
