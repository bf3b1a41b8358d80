"""Which image of one source goes with which of another, by their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

import numpy as np

from trainer.data.formats import SUFFIX
from trainer.text import composed

MOST_DEPTH = 4
Name = tuple[str, ...]
"""The folders, and then the file's name without its extension."""


def parsed(name: str) -> Name:
    return tuple(SUFFIX.sub("", composed(name).replace("\\", "/").removeprefix("./")).split("/"))


def words_of(name: Name) -> list[str]:
    return re.findall(r"\d+|[^\W\d_]+", name[-1])


def common_words(names: Sequence[Name]) -> set[str]:
    return set(words_of(names[0])).intersection(*map(words_of, names))


def without_words(names: Sequence[Name], dropped: set[str]) -> list[Name]:
    """And without leading zeros."""
    kept = (" ".join(word.lstrip("0") or "0" for word in words_of(name) if word not in dropped) for name in names)
    return [(*name[:-1], stem) for name, stem in zip(names, kept, strict=True)]


def spellings(ours: Sequence[str], theirs: Sequence[str]) -> Iterator[list[list[Name]]]:
    """Of both sources' names, from the strictest on. In the last, `cell_007_mask` and `img7x4` are both `7`."""
    yield [[(name,) for name in each] for each in (ours, theirs)]
    yield (names := [[*map(parsed, each)] for each in (ours, theirs)])
    common = [*map(common_words, names)]
    used = [{word for name in each for word in words_of(name)} for each in names]
    marks = [{word for word in own - other if word.isalpha()} for own, other in zip(common, used[::-1], strict=True)]
    yield [*map(without_words, names, marks)]
    if min(map(len, names)) > 1:  # a lone name has all its words in common
        yield [*map(without_words, names, common)]


def unique_matches(ours: Sequence[Name], theirs: Sequence[Name], key: Callable[[Name], Hashable]) -> np.ndarray:
    our_keys, their_keys = [*map(key, ours)], [*map(key, theirs)]
    our_counts, their_counts = Counter(our_keys), Counter(their_keys)
    places = {each: place for place, each in enumerate(their_keys) if their_counts[each] == our_counts[each] == 1}
    return np.array([places.get(each, -1) for each in our_keys], np.int64)


def ending(depth: int, name: Name) -> Name:
    return name[-depth:]


def matched(ours: Sequence[str], theirs: Sequence[str]) -> np.ndarray:
    """For each of `ours`, its place among `theirs`, or -1. All go by one rule: the strictest that pairs most."""
    best = np.full(len(ours), -1)
    if not (ours and theirs):
        return best

    def attempts() -> Iterator[np.ndarray]:
        for names in spellings(ours, theirs):
            deepest = max(len(name) for each in names for name in each)
            for depth in (0, *range(min(MOST_DEPTH, deepest - 1), 0, -1)):
                yield unique_matches(names[0], names[1], partial(ending, depth))

    for found in attempts():
        best = found if (found >= 0).sum() > (best >= 0).sum() else best
        if (best >= 0).sum() == min(len(ours), len(theirs)):
            break
    return best


def matched_patches(ours: Sequence[str], theirs: Sequence[str]) -> np.ndarray:
    """The same for patches. Images of different sizes are no pair, since their patches would not line up."""
    our_images, their_images = patches_by_image(ours), patches_by_image(theirs)
    found, others = np.full(len(ours), -1), [*their_images.values()]
    for own, place in zip(our_images.values(), matched([*our_images], [*their_images]).tolist(), strict=True):
        if place >= 0 and own.keys() == others[place].keys():
            found[[*own.values()]] = [others[place][corner] for corner in own]
    return found


def patches_by_image(names: Sequence[str]) -> dict[str, dict[str, int]]:
    images: dict[str, dict[str, int]] = defaultdict(dict)
    for place, name in enumerate(names):
        image, _, corner = name.rpartition("/")
        images[image][corner] = place
    return images
