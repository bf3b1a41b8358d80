"""Finds the images on a run's list in this machine's cache, and puts them together when no one set has them all."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainer.config.dataset import DatasetConfig
from trainer.data.cache import sets_folder
from trainer.data.entries import Contents, Decoded, Prepared, Source, content_id
from trainer.data.image_list import ImageList, hashes_of
from trainer.data.image_set import ImageSet
from trainer.data.prepare import family_of, first_whole, framing_of, prepare


class Supply(NamedTuple):
    """Pixels, and for each image on a list its row among them, or -1."""

    pixels: np.ndarray
    rows: np.ndarray


def is_supplied(wanted: ImageList, supplies: Sequence[Supply]) -> np.ndarray:
    return np.any([np.zeros(len(wanted), bool), *(supply.rows >= 0 for supply in supplies)], axis=0)


def pixels_at(place: int, supplies: Sequence[Supply]) -> np.ndarray:
    return next(supply.pixels[supply.rows[place]] for supply in supplies if supply.rows[place] >= 0)


def cached_sets(size: tuple[int, int], options: DatasetConfig) -> Iterator[ImageSet]:
    """Every whole set of this framing, from any source, since a run's data may have had other places."""
    framing = framing_of(size, options)
    for folder in sorted(sets_folder().glob("*/*")):
        images = None if folder.name.startswith("partial-") else first_whole([folder])
        if images and folder.parent == family_of(images.source, framing):
            yield images


def sets_holding(wanted: ImageList, candidates: Sequence[ImageSet]) -> list[ImageSet]:
    """A few of the candidates that together hold as many of the images as all do, the fullest first."""
    held = {images: wanted.rows_in(images) >= 0 for images in candidates}
    chosen, found = [], np.zeros(len(wanted), bool)
    for images in sorted(held, key=lambda each: (-held[each].sum(), each.classes != wanted.classes, len(each))):
        if (held[images] & ~found).any():
            chosen.append(images)
            found |= held[images]
    return chosen


def edited_files(wanted: ImageList, is_lost: np.ndarray, current: ImageSet) -> dict[int, tuple[int, int, int]]:
    """For each lost image whose name and class a new file has, the hashes of that file, by place on the list."""
    new = np.flatnonzero(~np.isin(current.ids, wanted.entries["id"]))
    classes, own_classes = (*current.classes, None), (*wanted.classes, None)
    rows = {(current.name(row), classes[current.labels[row]]): row for row in new.tolist()}
    lost = wanted[is_lost]
    keys = zip(lost.names(), (own_classes[label] for label in lost.entries["label"]), strict=True)
    places = np.flatnonzero(is_lost).tolist()
    return {place: hashes_of(current, rows[key]) for place, key in zip(places, keys, strict=True) if key in rows}


def assembled(wanted: ImageList, supplies: Sequence[Supply], size: tuple[int, int], options: DatasetConfig) -> ImageSet:
    """A new set in the cache, of those images on the list that any supply has."""
    places = np.flatnonzero(is_supplied(wanted, supplies))
    found, classes = wanted[places], (*wanted.classes, None)

    def entries() -> Iterator[Prepared]:
        for place, name, entry in zip(places.tolist(), found.names(), found.entries, strict=True):
            yield Prepared(name, classes[entry["label"]], int(entry["id"]), Decoded.of(pixels_at(place, supplies)))

    source = Source(str(content_id(found.entries.tobytes())), lambda: Contents(len(found), entries()))
    return prepare((f"the run in {wanted.file.parent.absolute()}", lambda: source), size, options)
