"""A prepared set of images: one folder in the cache, never changed once it is there."""

import json
import math
import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from copy import copy
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, cast, get_args

import numpy as np

from trainer.data.entries import DIM_LEVEL, RULES, Kind, Prepared, Remark, Skipped
from trainer.data.framing import Framing
from trainer.data.order import evenly_spaced
from trainer.data.patches import FIRST
from trainer.data.ranges import Levels, Quantiles, Range, bounds, described, natural_range, range_notes
from trainer.errors import UserError
from trainer.text import cause, composed, counted, listed, printable

MANIFEST = "manifest.json"
PIXELS = "pixels.bin"
RECORDS = "records.bin"
LABELS = "labels.bin"
NAMES = "names.bin"
SKIPPED = "skipped.jsonl"
CELLS = "cells.jsonl"
FILES = (PIXELS, RECORDS, NAMES, LABELS, SKIPPED, CELLS, MANIFEST)  # the manifest comes last, as it marks a whole set
CONTACT_SHEET = "contact-sheet.png"
RECORD = np.dtype([("id", "<u8"), ("look", "<u8"), ("name_end", "<i8"), ("remarks", "u1")])
PACKED_RECORD = struct.Struct("<QQqB")

UNREADABLE_LIMIT = 0.05
NAMED_IN_SUMMARY = 5
FATES = {
    Remark.UPSCALED: "upscaled",
    Remark.REDUCED: "reduced to 8 bits",
    Remark.DIM: "nearly black, using under 1/16 of the 16-bit range",
    Remark.FEWER_CHANNELS: "with more channels than a picture has, which are left out",
    Remark.FIRST_PAGE: "with further pages, which are left out unless --dataset.channels is their number",
    Remark.MISSING_VALUES: "with missing values, which count as the lowest of the range",
    Remark.LAST_BAND_AS_ALPHA: "whose last channel is read as transparency (--dataset.range 0,255 keeps it as a band)",
}


def mapped(file: Path | IO[bytes], dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.memmap(file, dtype, "r", shape=shape) if math.prod(shape) else np.empty(shape, dtype)


class ImageSet:
    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        for name, size in manifest["files"].items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{name} has the wrong size")
        self.folder = folder
        self.source: str = manifest["source"]
        self.rules: int = manifest.get("rules", 1)
        self.number_type: str | None = manifest.get("number_type")
        """Of the source, if the set keeps its depth."""
        self.values = mapped(folder / PIXELS, "<f4" if self.number_type else np.uint8, tuple(manifest["shape"]))
        """(N, H, W, C), memory-mapped: the bytes of pictures, or else float32 in the data's own units."""
        self.quantiles = np.array(manifest.get("quantiles", ()))
        self.take_range(natural_range(self.quantiles) if self.number_type else None)
        self.cut_from: int | None = manifest.get("cut_from")
        """If the rows are patches, the number of images that they cover."""
        self.labels = np.fromfile(folder / LABELS, "<i8")
        """(N,) int64 indexes into `classes`; -1 where an image has none."""
        self.classes: tuple[str, ...] = tuple(manifest["classes"])
        self.notes: tuple[str, ...] = tuple(manifest["notes"])
        """How the source was understood."""
        self.columns: tuple[str, ...] = tuple(manifest.get("columns", ()))
        """What the source's tables and caption files say of the images, besides their classes; see `cells`."""
        self.skipped_counts: dict[Kind, int] = manifest["skipped"]
        self.records = mapped(folder / RECORDS, RECORD, (len(self),))

    @classmethod
    def open(cls, folder: Path) -> "ImageSet":
        try:
            return cls(folder)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"cannot open the prepared images in {folder}: {cause(error)}") from None

    def __len__(self) -> int:
        return len(self.values)

    def take_range(self, pairs: Range | None) -> None:
        self.range = pairs
        self.pixels = cast(np.ndarray, Levels(self.values, pairs)) if pairs else self.values
        """(N, H, W, C) from 0 to 255: bytes, or for a set that keeps its depth, floats that span its range."""

    @property
    def noun(self) -> str:
        return "image" if self.cut_from is None else "patch"

    def within(self, pairs: Range | None) -> "ImageSet":
        """With this range in place of its own."""
        if not (pairs and self.range):
            return self
        bounds(pairs, self.values.shape[-1])
        images = copy(self)
        images.take_range(pairs)
        return images

    @cached_property
    def ids(self) -> np.ndarray:
        """(N,) uint64 hashes of the source images' bytes."""
        return np.array(self.records["id"])

    @cached_property
    def looks(self) -> np.ndarray:
        """(N,) uint64 hashes of the prepared pixels, equal for an image and its mirror."""
        return np.array(self.records["look"])

    @cached_property
    def _names(self) -> np.ndarray:
        return np.memmap(self.folder / NAMES, np.uint8, "r")

    def name(self, row: int) -> str:
        """The image's path inside its source."""
        row, ends = range(len(self))[row], self.records["name_end"]
        return self._names[ends[row - 1] if row else 0 : ends[row]].tobytes().decode()

    def names(self, rows: Iterable[int] | None = None) -> Iterator[str]:
        content, ends = (self.folder / NAMES).read_bytes(), [0, *self.records["name_end"].tolist()]
        return (content[ends[row] : ends[row + 1]].decode() for row in (range(len(self)) if rows is None else rows))

    def cells(self, columns: Collection[str]) -> dict[str, list[str | None]]:
        """By column, each image's cell as text, or None where it has none. Numbers and lists are written as in JSON."""
        cells: dict[str, list[str | None]] = {name: [None] * len(self) for name in columns}
        if cells.keys() & self.columns:
            with (self.folder / CELLS).open("rb") as lines:
                for row, values in map(json.loads, lines):
                    for name, column in cells.items():
                        column[row] = values.get(name)
        return cells

    def column(self, name: str) -> list[str | None]:
        return self.cells([name])[name]

    def some_names(self, rows: np.ndarray) -> str:
        return listed([self.name(row) for row in rows[:3]]) + (", ..." if len(rows) > 3 else "")

    def skipped(self, *kinds: Kind) -> Iterator[Skipped]:
        if any(self.skipped_counts[kind] for kind in kinds):
            with (self.folder / SKIPPED).open("rb") as lines:
                yield from (entry for line in lines if (entry := Skipped(*json.loads(line))).kind in kinds)

    def class_counts(self) -> dict[str, int]:
        return dict(zip(self.classes, np.bincount(self.labels + 1)[1:].tolist(), strict=True))

    def unlabelled_rows(self) -> np.ndarray:
        return np.flatnonzero((self.labels < 0) & bool(self.classes))

    def remarked_rows(self, remark: Remark) -> np.ndarray:
        return np.flatnonzero(self.records["remarks"] & remark.value)

    def duplicate_rows(self) -> np.ndarray:
        """Rows whose file is, byte for byte, that of an earlier row."""
        rows = np.argsort(self.ids, kind="stable")
        return np.sort(rows[1:][np.diff(self.ids[rows]) == 0])

    def objection(self, may_reduce: bool = False) -> str | None:
        """Many unreadable files mean a failed download or copy, and a model of the rest would mislead.

        `may_reduce` says that the user has asked for deep images to be read as 8-bit pictures.
        """
        unreadable = self.skipped_counts["unreadable"]
        if unreadable > UNREADABLE_LIMIT * (total := (self.cut_from or len(self)) + unreadable):
            examples = "; ".join(f"{file}: {reason}" for file, reason, _ in islice(self.skipped("unreadable"), 3))
            return (
                f"{unreadable:,} of {counted(total, 'image')} cannot be read, which is over {UNREADABLE_LIMIT:.0%} "
                f"({examples}). Convert, repair or remove them; `imago inspect` lists them all."
            )
        spoilt = self.remarked_rows(Remark.DIM | Remark.FEWER_CHANNELS)
        if len(spoilt) > UNREADABLE_LIMIT * len(self) and not may_reduce:
            return (
                f"the set is read as 8-bit pictures, but {counted(len(spoilt), self.noun)} would be nearly black or "
                f"lose channels ({self.some_names(spoilt)}). Keep the two kinds apart, as with --dataset.folder. "
                "--dataset.range LOW,HIGH reads the values as they are, and --dataset.dtype uint8 accepts the loss."
            )
        return None

    def notes_on_values(self) -> Iterator[str]:
        if self.range and len(self):
            yield f"The {self.number_type} values keep their depth, in the range {described(self.range)}"
            yield from range_notes(self.quantiles, self.range)
            if (self.number_type, self.values.shape[-1]) == ("uint8", 4):
                yield "The fourth channel is read as a band. If it is transparency, give --dataset.dtype uint8"
        elif len(self) and not len(self.remarked_rows(Remark.DIM)):
            brightest = self.values[evenly_spaced(len(self), 32), ..., :3].max()
            if brightest <= DIM_LEVEL:
                yield f"The images are nearly black. --dataset.range 0,{max(1, brightest)} would spread their values"

    def summary(self, limit: int | None = NAMED_IN_SUMMARY) -> list[str]:
        """What the user should know before training, naming at most `limit` skipped files of each kind."""
        lines = [*self.notes, *self.notes_on_values()]
        headings: list[tuple[Kind, str, str]] = [
            ("unreadable", "unreadable image", "skipped"),
            ("ignored", "other file", "not used"),
            ("missing", "label", "without an image"),
        ]
        for kind, noun, fate in headings:
            if count := self.skipped_counts[kind]:
                lines.append(f"{counted(count, noun)} {fate}:")
                lines += [f"  {file}: {reason}" for file, reason, _ in islice(self.skipped(kind), limit)]
                if limit is not None and count > limit:
                    lines.append(f"  and {count - limit:,} more, which `imago inspect` lists")
        for rows, noun, fate in [
            (self.unlabelled_rows(), self.noun, "without a label, used with no class"),
            (self.duplicate_rows(), "exact duplicate", "used"),
            *((self.remarked_rows(remark), self.noun, fate) for remark, fate in FATES.items()),
        ]:
            if len(rows):
                lines.append(f"{counted(len(rows), noun)} {fate}: {self.some_names(rows)}")
        return lines


def class_order(name: str) -> tuple[float, str]:
    """Numbered classes come in the order of their numbers."""
    return (float(name) if name.removeprefix("-").isdecimal() else float("inf")), name


def lookalike_notes(classes: Iterable[str]) -> list[str]:
    spellings = defaultdict(list)
    for name in classes:
        spellings[name.casefold().strip()].append(name)
    alike = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    return [f"Kept as separate classes, though spelt alike: {listed(alike)}"] if alike else []


def write_set(
    folder: Path, entries: Iterable[Prepared | Skipped], framing: Framing, source: str, notes: list[str]
) -> None:
    """`notes` is read after the last entry. Everything is on the disk when this returns."""
    met: dict[str | None, int] = {}  # labels, numbered in the order of their first image
    numbers = array("i")
    columns: dict[str, None] = {}
    skipped = dict.fromkeys(get_args(Kind), 0)
    quantiles, cut_from = Quantiles(framing.channels), 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in FILES}
        name_end = 0
        for entry in entries:
            if isinstance(entry, Skipped):
                skipped[entry.kind] += 1
                line = json.dumps([printable(entry.file), printable(entry.reason), entry.kind])
                files[SKIPPED].write(f"{line}\n".encode())
            else:
                name_end += files[NAMES].write(printable(entry.name).encode())
                files[PIXELS].write(entry.image.pixels)
                files[RECORDS].write(PACKED_RECORD.pack(entry.id, entry.image.look, name_end, entry.image.remarks))
                if framing.depth:
                    quantiles.add(np.frombuffer(entry.image.pixels, framing.dtype))
                cut_from += entry.name.endswith(FIRST)
                if entry.cells:
                    columns |= dict.fromkeys(entry.cells)
                    files[CELLS].write(f"{json.dumps([len(numbers), entry.cells])}\n".encode())
                numbers.append(met.setdefault(entry.label, len(met)))

        spelt = [label and printable(composed(label)) for label in met]
        classes = sorted({name for name in spelt if name}, key=class_order)
        places = {name: place for place, name in enumerate(classes)}
        files[LABELS].write(np.array([places[name] if name else -1 for name in spelt], "<i8")[numbers].data)
        manifest: dict[str, Any] = {
            "source": source,
            "rules": RULES,
            "shape": [len(numbers), *framing.shape],
            "classes": classes,
            "notes": [printable(note) for note in notes + lookalike_notes(classes)],
            "columns": list(columns),
            "skipped": skipped,
            "files": {name: file.tell() for name, file in files.items() if name != MANIFEST},
        }
        if framing.depth:
            manifest |= {"number_type": framing.depth.number_type, "quantiles": quantiles.table()}
        if framing.fit == "patches":
            manifest["cut_from"] = cut_from
        files[MANIFEST].write(json.dumps(manifest, indent=1).encode())
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
