"""Writes the files of an image set, one image at a time."""

import json
import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

import numpy as np

from trainer.data.entries import Kind, Prepared, Skipped
from trainer.data.image_set import FILES, LABELS, MANIFEST, NAMES, PIXELS, RECORDS, SKIPPED
from trainer.text import composed, listed, printable

PACKED_RECORD = struct.Struct("<QQqB")  # image_set.RECORD


def class_order(name: str) -> tuple[float, str]:
    """Numbered classes come in the order of their numbers."""
    return (float(name) if name.isdecimal() else float("inf")), name


def lookalike_notes(classes: Iterable[str]) -> list[str]:
    spellings = defaultdict(list)
    for name in classes:
        spellings[name.casefold().strip()].append(name)
    alike = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    return [f"Kept as separate classes, though spelt alike: {listed(alike)}"] if alike else []


def write_set(
    folder: Path, entries: Iterable[Prepared | Skipped], shape: tuple[int, int, int], source: str, notes: list[str]
) -> None:
    """`notes` is read after the last entry. Everything is on the disk when this returns."""
    met: dict[str | None, int] = {}  # labels, numbered in the order of their first image
    numbers = array("i")
    skipped = dict.fromkeys(get_args(Kind), 0)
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
                numbers.append(met.setdefault(entry.label, len(met)))

        spelt = [label and printable(composed(label)) for label in met]
        classes = sorted({name for name in spelt if name}, key=class_order)
        places = {name: place for place, name in enumerate(classes)}
        files[LABELS].write(np.array([places[name] if name else -1 for name in spelt], "<i8")[numbers].data)
        manifest = {
            "source": source,
            "shape": [len(numbers), *shape],
            "classes": classes,
            "notes": [printable(note) for note in notes + lookalike_notes(classes)],
            "skipped": skipped,
            "files": {name: file.tell() for name, file in files.items() if name != MANIFEST},
        }
        files[MANIFEST].write(json.dumps(manifest, indent=1).encode())
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
