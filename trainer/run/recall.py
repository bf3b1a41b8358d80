"""Finds the images on a run's list for all ranks, wherever they are now: in the source, or in any node's cache."""

import logging
import socket
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from trainer.data.cache import cache_root
from trainer.data.changes import Changes
from trainer.data.entries import content_id
from trainer.data.framing import Framing
from trainer.data.image_list import HASHES, ImageList
from trainer.data.image_set import ImageSet, mapped
from trainer.data.recovery import Origin, Supply, assembled, edited_files, is_supplied, pixels_at, search
from trainer.ranks import Ranks

logger = logging.getLogger(__name__)
BYTES_PER_MESSAGE = 2**25


def recall(
    ranks: Ranks, wanted: ImageList, origin: Origin, same_set: bool, reports_others: bool = True
) -> tuple[ImageSet | None, np.ndarray]:
    """A set, and the row in it of each listed image, which is -1 for one that is gone. It says what has changed.

    Nodes get the same pixels for each image. With `same_set`, they also get them in the same rows.
    `reports_others` is for a source of which the list had every image.
    """
    # The first rank with each cache works for all that share it.
    caches = ranks.each(lambda: (socket.gethostname(), cache_root()))
    leader, leaders = caches.index(caches[ranks.index]), sorted({caches.index(cache) for cache in caches})
    main = ranks.from_main(partial(search, wanted, origin))
    sets: list[ImageSet] = []

    def on_leader(work: Callable[[], Any]) -> Any:
        return ranks.each(work if leader == ranks.index else lambda: None)[leader]

    def open_sets() -> None:
        sees_all = ranks.is_main or (main.is_complete and all(folder.exists() for folder in main.folders))
        own = main if sees_all else search(wanted, replace(origin, is_required=False))
        current = [own.current] if own.current and own.current not in own.folders and own.current.exists() else []
        sets.extend(map(ImageSet.open, own.folders + current))

    on_leader(open_sets)

    def take_stock(listed: ImageList) -> tuple[list[Supply], np.ndarray]:
        """This rank's supplies, and (leaders, images): which images each leader has."""
        supplies = [Supply(images.values, listed.rows_in(images)) for images in sets]
        masks = ranks.gathered(np.packbits(is_supplied(listed, supplies)))
        return supplies, np.unpackbits(np.stack([masks[rank] for rank in leaders]), axis=1, count=len(listed)) > 0

    supplies, owned = take_stock(wanted)
    is_lost = ~np.any(owned, axis=0)
    current = next((images for images in sets if images.folder == main.current), None)
    edits = ranks.from_main(lambda: edited_files(wanted, is_lost, current) if current and is_lost.any() else {})
    changes = Changes(wanted, current, main.problem, is_lost, np.isin(np.arange(len(wanted)), list(edits)))
    ranks.from_main(changes.check_losses)
    used = replace(wanted, entries=wanted.entries.copy())
    if edits:
        for place, hashes in edits.items():
            used.entries[list(HASHES)][place] = hashes
        supplies, owned = take_stock(used)

    images, rows = None, np.full(len(used), -1)
    if count := np.any(owned, axis=0).sum():
        whole = next((each for each, own in zip(sets, supplies, strict=True) if (own.rows >= 0).sum() == count), None)
        if (owned != owned[0]).any():
            supplies.append(exchange(ranks, supplies, leaders, owned, origin.framing))
        if same_set:
            choices = ranks.gathered(whole and content_id(whole.records.tobytes()))
            whole = whole if len({choices[rank] for rank in leaders}) == 1 else None
        images = ImageSet.open(on_leader(lambda: (whole or assembled(used, supplies, origin)).folder))
        images = images.within(origin.options.range)
        rows = used.rows_in(images)

    def report() -> None:
        changes.check_source(images, rows, origin.is_required)
        is_training_source = reports_others and not wanted.entries["is_held_out"].all()
        for line in (*changes.report(), *(changes.ignored(used) if is_training_source else ())):
            logger.warning("%s", line)

    ranks.from_main(report)
    return images, rows


def exchange(
    ranks: Ranks, supplies: Sequence[Supply], leaders: Sequence[int], owned: np.ndarray, framing: Framing
) -> Supply:
    """Sends images from the leaders that have them to those that do not, and returns what this rank has received."""
    is_unsent = ~np.all(owned, axis=0)
    is_needed = ~owned[leaders.index(ranks.index)] if ranks.index in leaders else np.zeros_like(is_unsent)
    rows, count, most = np.full(len(is_unsent), -1), 0, max(1, BYTES_PER_MESSAGE // framing.image_bytes)
    # On disk, as a node with an empty cache may need the whole set.
    with tempfile.TemporaryFile(dir=cache_root()) as file:
        for sender, has in zip(leaders, owned, strict=True):
            places = np.flatnonzero(is_unsent & has)
            is_unsent &= ~has
            for start in range(0, len(places), most):
                chunk = places[start : start + most]
                if sender == ranks.index:
                    pixels = np.stack([pixels_at(place, supplies) for place in chunk])
                else:
                    pixels = np.empty((len(chunk), *framing.shape), framing.dtype)
                dist.broadcast(torch.from_numpy(pixels), sender, group=ranks.group)
                kept = chunk[is_needed[chunk]]
                ranks.each(partial(file.write, pixels[is_needed[chunk]].tobytes()))
                rows[kept] = count + np.arange(len(kept))
                count += len(kept)
        ranks.each(file.flush)
        return Supply(mapped(file, framing.dtype, (count, *framing.shape)), rows)
