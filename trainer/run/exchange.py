"""Sends images from the nodes whose caches have them to those whose caches do not."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from trainer.data.cache import cache_root
from trainer.data.recovery import Supply, pixels_at
from trainer.ranks import Ranks

BYTES_PER_MESSAGE = 2**25


def exchange(
    ranks: Ranks, supplies: Sequence[Supply], owned: Mapping[int, np.ndarray], shape: tuple[int, int, int]
) -> Supply:
    """What this rank has received. `owned` says, for one rank of each cache, which images on the list it has."""
    is_unsent = ~np.all(list(owned.values()), axis=0)
    is_needed = ~owned[ranks.index] if ranks.index in owned else np.zeros_like(is_unsent)
    rows, count, most = np.full(len(is_unsent), -1), 0, max(1, BYTES_PER_MESSAGE // math.prod(shape))
    if not (is_unsent & np.any(list(owned.values()), axis=0)).any():
        return Supply(np.empty((0, *shape), np.uint8), rows)
    # On disk, as a node with an empty cache may need the whole set.
    with tempfile.TemporaryFile(dir=cache_root()) as file:
        for sender, has in owned.items():
            places = np.flatnonzero(is_unsent & has)
            is_unsent &= ~has
            for start in range(0, len(places), most):
                chunk = places[start : start + most]
                if sender == ranks.index:
                    pixels = np.stack([pixels_at(place, supplies) for place in chunk])
                else:
                    pixels = np.empty((len(chunk), *shape), np.uint8)
                dist.broadcast(torch.from_numpy(pixels), sender, group=ranks.group)
                kept = chunk[is_needed[chunk]]
                ranks.each(partial(file.write, pixels[is_needed[chunk]].tobytes()))
                rows[kept] = count + np.arange(len(kept))
                count += len(kept)
        ranks.each(file.flush)
        received = np.memmap(file, np.uint8, "r", shape=(count, *shape)) if count else np.empty((0, *shape), np.uint8)
    return Supply(received, rows)
