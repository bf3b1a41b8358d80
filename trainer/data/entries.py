"""What passes from a source, through decoding, into the cache."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Literal, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from trainer.data.framing import Framing
from trainer.errors import UserError
from trainer.text import cause, printable

DIM_LEVEL = 16  # 12-bit values in a 16-bit file reach no higher
RULES = 3
"""The version of the rules that find a source's images and classes. Raise it when they would find others."""


class Encoded(NamedTuple):
    """An image as its source stores it. `read` may be called later, from any thread."""

    name: str
    label: str | None
    size: int
    read: Callable[[], bytes]
    cells: Mapping[str, str] = {}
    """Its row of a table, and its caption, by column."""

    @classmethod
    def of(cls, name: str, label: str | None, content: bytes, cells: Mapping[str, str]) -> "Encoded":
        """For one that is in memory already."""
        return cls(name, label, len(content), lambda: content, cells)


class Remark(IntFlag):
    UPSCALED = 1
    DIM = 2
    REDUCED = 4
    FEWER_CHANNELS = 8
    FIRST_PAGE = 16
    MISSING_VALUES = 32
    LAST_BAND_AS_ALPHA = 64


class Decoded(NamedTuple):
    look: int
    """A hash that an image shares with its mirror."""
    remarks: int
    pixels: bytes

    @classmethod
    def of(cls, pixels: np.ndarray, remarks: int = 0) -> "Decoded":
        content = pixels.tobytes()
        return cls(min(content_id(content), content_id(pixels[:, ::-1].tobytes())), int(remarks), content)


class Prepared(NamedTuple):
    name: str
    label: str | None
    id: int
    image: Decoded
    cells: Mapping[str, str] = {}


Kind = Literal["unreadable", "ignored", "missing"]


class Skipped(NamedTuple):
    """A damaged image (unreadable), a file that is not for training (ignored), or a label's absent image (missing)."""

    file: str
    reason: str
    kind: Kind = "ignored"


@dataclass
class Contents:
    """A source's entries in their final order. Reading them may add notes for the summary."""

    count: int
    entries: Iterable[Encoded | Prepared | Skipped]
    notes: list[str] = field(default_factory=list)
    framing: Framing | None = None
    """With the channels and the depth, if the source knows them. Otherwise its first images decide."""


class Source(NamedTuple):
    """`stamp` is cheap to get and changes when the data does. `read` is called only if the cache lacks that stamp."""

    stamp: str
    read: Callable[[], Contents]


@contextmanager
def reading(name: object, *errors: type[Exception]) -> Iterator[None]:
    """Reports an OSError, or one of `errors`, as the fault of the named file."""
    errors += (OSError,)
    try:
        yield
    except errors as error:
        raise UserError(f"cannot read {printable(str(name))}: {cause(error)}") from None


def content_id(content: bytes) -> int:
    return xxh3_64_intdigest(content)
