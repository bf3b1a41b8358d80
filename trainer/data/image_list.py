"""images.jsonl: a run's list of its own images, by which it finds them again. It is written once and never edited."""

import json
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from trainer.data.entries import RULES, content_id
from trainer.data.image_set import NAMED_IN_SUMMARY, ImageSet
from trainer.data.selection import Selection
from trainer.errors import UserError
from trainer.files import replacing
from trainer.text import listed

# Of the file's bytes; of the prepared pixels, shared with their mirror image; and of exactly those pixels.
HASHES = ("id", "look", "pixels")
ENTRY = np.dtype([*((name, "<u8") for name in HASHES), ("label", "<i8"), ("is_held_out", "?"), ("line", "<i8")])


def hashes_of(images: ImageSet, row: int) -> tuple[int, int, int]:
    return int(images.ids[row]), int(images.looks[row]), content_id(images.values[row].tobytes())


def write_list(file: Path, selection: Selection, images: ImageSet, held_images: ImageSet) -> None:
    with replacing(file) as partial, partial.open("w") as lines:
        print(json.dumps({"classes": selection.classes, "rules": RULES}), file=lines)
        for use, part, source in (("train", selection.train, images), ("held_out", selection.held_out, held_images)):
            for row, label in zip(part.rows.tolist(), part.labels.tolist(), strict=True):
                hashes = {name: f"{value:016x}" for name, value in zip(HASHES, hashes_of(source, row), strict=True)}
                print(json.dumps({"file": source.name(row), **hashes, "label": label, "use": use}), file=lines)


@dataclass(frozen=True)
class ImageList:
    file: Path
    classes: tuple[str, ...]
    entries: np.ndarray
    """Of type ENTRY. Format 1 has no hashes of pixels, so there they are 0."""
    rules: int

    @classmethod
    def read(cls, file: Path) -> "ImageList":
        def entry(number: int, line: dict) -> tuple:
            hashes = (int(line.get(name, "0"), 16) for name in HASHES)
            return *hashes, line["label"], line["use"] == "held_out", number

        try:
            with file.open("rb") as lines:
                header = json.loads(next(lines))
                classes = tuple(header["classes"])
                entries = np.fromiter((entry(number, json.loads(line)) for number, line in enumerate(lines)), ENTRY)
        except (FileNotFoundError, StopIteration, KeyError, ValueError):
            raise UserError(f"{file}, the list of the run's images, is missing or damaged") from None
        return cls(file, classes, entries, header.get("rules", 1))

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, chosen: np.ndarray) -> "ImageList":
        return replace(self, entries=self.entries[chosen])

    def names(self) -> list[str]:
        """Read when asked for, as a start whose data is unchanged needs none."""
        wanted = set(self.entries["line"].tolist())
        with self.file.open("rb") as lines:
            return [json.loads(line)["file"] for number, line in enumerate(islice(lines, 1, None)) if number in wanted]

    def some_names(self) -> str:
        return listed(self.names(), NAMED_IN_SUMMARY)

    def rows_in(self, images: ImageSet) -> np.ndarray:
        """The row of each image: that of the same file, or else of the same pixels, or else -1."""
        rows = positions(self.entries["id"], images.ids)
        if len(rest := self.entries[rows < 0]):
            alike = np.flatnonzero(np.isin(images.looks, rest["look"]))
            hashes = np.array([hashes_of(images, row)[2] for row in alike.tolist()], np.uint64)
            rows[rows < 0] = np.append(alike, -1)[positions(rest["pixels"], hashes)]
        return rows


def positions(wanted: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where each wanted value first occurs among `values`, or -1."""
    if not len(values):
        return np.full(len(wanted), -1)
    order = np.argsort(values, kind="stable")
    found = order[np.searchsorted(values[order], wanted).clip(max=len(values) - 1)]
    return np.where(values[found] == wanted, found, -1)
