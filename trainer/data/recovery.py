"""Finds the images on a run's list in its source or this node's cache, and joins them if no one set has them all."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.config.dataset import DatasetConfig
from trainer.data.cache import sets_folder
from trainer.data.entries import RULES, Contents, Decoded, Prepared, Source, content_id
from trainer.data.framing import Depth, Framing
from trainer.data.image_list import ImageList, hashes_of
from trainer.data.image_set import ImageSet
from trainer.data.prepare import family_of, first_whole, framing_of, prepare, suits
from trainer.errors import UserError

logger = logging.getLogger(__name__)


class Supply(NamedTuple):
    """Stored values, and for each image on a list its row among them, or -1."""

    pixels: np.ndarray
    rows: np.ndarray


def is_supplied(wanted: ImageList, supplies: Sequence[Supply]) -> np.ndarray:
    return np.any([np.zeros(len(wanted), bool), *(supply.rows >= 0 for supply in supplies)], axis=0)


def pixels_at(place: int, supplies: Sequence[Supply]) -> np.ndarray:
    return next(supply.pixels[supply.rows[place]] for supply in supplies if supply.rows[place] >= 0)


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

    @property
    def framing(self) -> Framing:
        """Of the stored images. The options have to be those that a model was trained with."""
        framing = framing_of(self.size, self.options)
        return replace(
            framing, depth=Depth(self.options.dtype or "float32", framing.channels) if self.options.range else None
        )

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
    # A commit cannot change, so there is nothing to ask the Hub.
    if origin.commit and (cached := search_cache(wanted, origin)).is_complete:
        return cached
    try:
        current = origin.read()
    except (UserError, OSError) as error:
        if found := search_all_files(wanted, origin):
            return found
        if origin.is_required:
            raise
        return replace(search_cache(wanted, origin), problem=str(error).rstrip("."))
    has = wanted.rows_in(current) >= 0
    if wanted.rules != RULES and not has.all() and (found := search_all_files(wanted, origin, has.sum())):
        return found
    for line in current.summary():
        logger.info("%s", line)
    if has.all():
        return Search([current.folder], True, current.folder)
    return replace(search_cache(wanted, origin), current=current.folder)


def search_all_files(wanted: ImageList, origin: Origin, to_beat: int = 0) -> Search | None:
    """The list has the run's labels, so it needs only the files, however their layout or table would be read today."""
    everything = {"layout": "folders", "labels": False, "split": None, "table": None, "label_column": None}
    try:
        images = replace(origin, options=origin.options.model_copy(update=everything)).read()
    except (UserError, OSError):
        return None
    if (has := wanted.rows_in(images) >= 0).sum() <= to_beat:
        return None
    logger.info("A new run would not read %s as this one did. It keeps to its own images and labels.", images.source)
    return Search([images.folder], True) if has.all() else replace(search_cache(wanted, origin), current=images.folder)


def search_cache(wanted: ImageList, origin: Origin) -> Search:
    """Looks in every whole set of this framing, from any source, since a run's data may have had other places."""
    framings = origin.framing, replace(origin.framing, channels=3)  # the latter if the data chose the channels
    held: dict[ImageSet, np.ndarray] = {}
    for folder in sorted(sets_folder().glob("*/*")):
        images = None if folder.name.startswith("partial-") else first_whole([folder])
        if (
            images
            and suits(images, origin.options)
            and any(folder.parent == family_of(images.source, each) for each in framings)
        ):
            held[images] = wanted.rows_in(images) >= 0
    folders, found = [], np.zeros(len(wanted), bool)
    for images in sorted(held, key=lambda each: (-held[each].sum(), each.classes != wanted.classes, len(each))):
        if (held[images] & ~found).any():
            folders.append(images.folder)
            found |= held[images]
    return Search(folders, bool(found.all()))


def edited_files(wanted: ImageList, is_lost: np.ndarray, current: ImageSet) -> dict[int, tuple[int, int, int]]:
    """For each lost image whose name and class a new file has, the hashes of that file, by place on the list."""
    new = np.flatnonzero(~np.isin(current.ids, wanted.entries["id"]))
    classes, own_classes = (*current.classes, None), (*wanted.classes, None)
    rows = {(current.name(row), classes[current.labels[row]]): row for row in new.tolist()}
    lost = wanted[is_lost]
    keys = zip(lost.names(), (own_classes[label] for label in lost.entries["label"]), strict=True)
    places = np.flatnonzero(is_lost).tolist()
    return {place: hashes_of(current, rows[key]) for place, key in zip(places, keys, strict=True) if key in rows}


def assembled(wanted: ImageList, supplies: Sequence[Supply], origin: Origin) -> ImageSet:
    """A new set in the cache, of those images on the list that any supply has."""
    places = np.flatnonzero(is_supplied(wanted, supplies))
    found, classes = wanted[places], (*wanted.classes, None)

    def entries() -> Iterator[Prepared]:
        for place, name, entry in zip(places.tolist(), found.names(), found.entries, strict=True):
            yield Prepared(name, classes[entry["label"]], int(entry["id"]), Decoded.of(pixels_at(place, supplies)))

    source = Source(
        str(content_id(found.entries.tobytes())), lambda: Contents(len(found), entries(), [], origin.framing)
    )
    return prepare((f"the run in {wanted.file.parent.absolute()}", lambda: source), origin.size, origin.options)
