"""Finds the images on a run's list for all ranks, wherever they are now: in the source, or in any node's cache."""

import logging
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from trainer.config.dataset import DatasetConfig
from trainer.data.cache import cache_root
from trainer.data.changes import Changes
from trainer.data.entries import content_id
from trainer.data.image_list import HASHES, ImageList
from trainer.data.image_set import ImageSet
from trainer.data.prepare import prepare
from trainer.data.recovery import Supply, assembled, cached_sets, edited_files, is_supplied, sets_holding
from trainer.errors import UserError
from trainer.ranks import Ranks
from trainer.run.exchange import exchange

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """A source of a run's images, and how to read it."""

    source: str | None
    size: tuple[int, int]
    options: DatasetConfig
    commit: str | None = None
    """At which the run read it from the Hub."""
    is_required: bool = False
    """The command names it for the first time, so if it cannot be read, the name is wrong."""

    def read(self) -> ImageSet:
        if self.commit:
            with suppress(UserError):  # the commit can be erased, while the branch still has the images
                return prepare(self.source, self.size, self.options.model_copy(update={"revision": self.commit}))
        return prepare(self.source, self.size, self.options)


@dataclass(frozen=True)
class Search:
    """What one node has found."""

    folders: list[Path]
    """The sets that hold images on the list, the fullest first."""
    is_complete: bool
    current: Path | None = None
    """The set that the source gives now."""
    problem: str | None = None
    """Why it gives none."""


def search(wanted: ImageList, origin: Origin) -> Search:
    def in_cache() -> Search:
        sets = sets_holding(wanted, list(cached_sets(origin.size, origin.options)))
        is_complete = is_supplied(wanted, [Supply(images.pixels, wanted.rows_in(images)) for images in sets]).all()
        return Search([images.folder for images in sets], bool(is_complete))

    # A commit cannot change, so there is nothing to ask the Hub.
    if origin.commit and (cached := in_cache()).is_complete:
        return cached
    try:
        current = origin.read()
    except (UserError, OSError) as error:
        if origin.is_required:
            raise
        return replace(in_cache(), problem=str(error).rstrip("."))
    for line in current.summary():
        logger.info("%s", line)
    if (wanted.rows_in(current) >= 0).all():
        return Search([current.folder], True, current.folder)
    return replace(in_cache(), current=current.folder)


def recall(ranks: Ranks, wanted: ImageList, origin: Origin, same_set: bool) -> tuple[ImageSet | None, np.ndarray]:
    """A set, and the row in it of each listed image, which is -1 for one that is gone. It says what has changed.

    Nodes get the same pixels for each image. With `same_set`, they also get them in the same rows.
    """
    # The first rank with each cache works for all that share it.
    caches = ranks.each(lambda: (socket.gethostname(), cache_root()))
    leader, leaders = caches.index(caches[ranks.index]), sorted({caches.index(cache) for cache in caches})
    is_leader, main = leader == ranks.index, ranks.from_main(partial(search, wanted, origin))
    sets: list[ImageSet] = []

    def open_sets() -> None:
        sees_all = ranks.is_main or (main.is_complete and all(folder.exists() for folder in main.folders))
        own = main if sees_all else search(wanted, replace(origin, is_required=False))
        current = [own.current] if own.current and own.current not in own.folders and own.current.exists() else []
        sets.extend(map(ImageSet.open, own.folders + current))

    ranks.each(open_sets if is_leader else lambda: None)

    def take_stock(listed: ImageList) -> tuple[list[Supply], dict[int, np.ndarray]]:
        """This rank's supplies, and which images each leader has."""
        supplies = [Supply(images.pixels, listed.rows_in(images)) for images in sets]
        masks = ranks.gathered(np.packbits(is_supplied(listed, supplies)))
        return supplies, {rank: np.unpackbits(masks[rank], count=len(listed)) > 0 for rank in leaders}

    supplies, owned = take_stock(wanted)
    is_lost = ~np.any(list(owned.values()), axis=0)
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
    if count := np.any(list(owned.values()), axis=0).sum():
        shape = (*origin.size, origin.options.channels)
        received = exchange(ranks, supplies, owned, shape)
        whole = next((each for each, own in zip(sets, supplies, strict=True) if (own.rows >= 0).sum() == count), None)
        if same_set:
            choices = ranks.gathered(whole and content_id(whole.records.tobytes()))
            whole = whole if len({choices[rank] for rank in leaders}) == 1 else None

        def settle() -> Path:
            if not is_leader:
                return Path()
            return (whole or assembled(used, [*supplies, received], origin.size, origin.options)).folder

        images = ImageSet.open(ranks.each(settle)[leader])
        rows = used.rows_in(images)

    def report() -> None:
        changes.check_source(images, rows, origin.is_required)
        is_training_source = not wanted.entries["is_held_out"].all()
        for line in (*changes.report(), *(changes.ignored(used) if is_training_source else ())):
            logger.warning("%s", line)

    ranks.from_main(report)
    return images, rows
