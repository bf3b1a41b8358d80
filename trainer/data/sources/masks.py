"""Annotations that lie among their images, as `0_mask.png` does beside `0.png`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from trainer.data.formats import SUFFIX
from trainer.data.sources.layout import ANNOTATIONS, IMAGES

FEWEST_ANNOTATED = 0.1  # of the images; under that, `mustang_gt.jpg` beside `mustang.jpg` is taken for chance
Key = tuple[str, ...]
"""The folder, and then the words and numbers of a file's name."""


def key_of(path: str) -> Key:
    """Without a word such as `img`, whose place `mask` takes."""
    folder, _, name = SUFFIX.sub("", path).rpartition("/")
    return folder, *(word for word in re.findall(r"\d+|[^\W\d_]+", name.lower()) if word not in IMAGES)


def image_keys(path: str) -> set[Key]:
    """Of the images that a file would annotate: `7_mask_2` belongs to `7_2` or to `7`. Empty for a plain name."""
    if not ANNOTATIONS.search(path.rpartition("/")[2].lower()):  # which spares most names the slower rest
        return set()
    folder, *words = key_of(path)
    if not (places := [place for place, word in enumerate(words) if ANNOTATIONS.fullmatch(word)]):
        return set()
    keys = {(folder, *(word for place, word in enumerate(words) if place not in places))}
    if before := words[: places[0]]:
        keys.add((folder, *before))
    return keys


def paired_masks(candidates: Collection[str], images: Iterable[str]) -> set[str]:
    """Those of the `candidates` whose own image is among the `images`, which include them."""
    if not candidates:  # so that the images are not walked again
        return set()
    by_key = defaultdict(list)
    for path in candidates:
        for key in image_keys(path):
            by_key[key].append(path)
    masks, plain, annotated = set(), 0, 0
    for path in images:
        if not image_keys(path):
            own = by_key.get(key_of(path), [])
            masks.update(own)
            plain += 1
            annotated += bool(own)
    return masks if annotated >= FEWEST_ANNOTATED * plain else set()
