"""What `imago inspect` shows of an image set: its full account, for people and for programs, and its pictures."""

import math
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from trainer.data.entries import Remark
from trainer.data.image_set import ImageSet
from trainer.data.order import evenly_spaced
from trainer.data.sheets import class_sheet
from trainer.text import composed, counted, listed

SHEET_SIDE = 1024  # pixels, roughly, before small images are enlarged
MOST_PER_SIDE = 16


def as_json(images: ImageSet, sheet: Path | None, objection: str | None) -> dict[str, Any]:
    def names(rows: np.ndarray) -> list[str]:
        return [images.name(row) for row in rows]

    return {
        "used": len(images),
        "shape": images.pixels.shape[1:],
        "dtype": images.number_type or "uint8",
        "range": images.range,
        "cut_from": images.cut_from,
        "classes": images.classes,
        "class_counts": images.class_counts(),
        "columns": images.columns,
        "skipped": [entry._asdict() for entry in images.skipped("unreadable", "ignored")],
        "labels_without_image": [entry.file for entry in images.skipped("missing")],
        "unlabelled": names(images.unlabelled_rows()),
        "duplicates": names(images.duplicate_rows()),
        "upscaled": names(images.remarked_rows(Remark.UPSCALED)),
        "nearly_black": names(images.remarked_rows(Remark.DIM)),
        "notes": images.notes + tuple(images.notes_on_values()),
        "trainable": objection is None,
        "contact_sheet": sheet and str(sheet),
    }


def as_lines(images: ImageSet, sheet: Path | None, objection: str | None) -> list[str]:
    _, height, width, channels = images.pixels.shape
    classes = counted(len(images.classes), "class") if images.classes else "no classes"
    used = counted(len(images), images.noun) + (f" of {counted(images.cut_from, 'image')}" if images.cut_from else "")
    lines = [f"{used} used, at {height}x{width} with {counted(channels, 'channel')}; {classes}"]
    lines += [f"{count:>9,}  {name}" for name, count in images.class_counts().items()]
    if images.columns:
        lines.append(f"Columns kept: {listed(images.columns)}")
    lines += images.summary(limit=None)
    if objection:
        lines.append(f"Training would stop: {objection}")
    if sheet:
        lines.append(f"Contact sheet: {sheet}")
    return lines


def contact_sheet(images: ImageSet) -> Image.Image:
    """Images from evenly across the set, class by class."""
    per_side = min(MOST_PER_SIDE, max(4, SHEET_SIDE // max(images.pixels.shape[1:3])))
    count = min(len(images), per_side**2)
    rows = np.argsort(images.labels, kind="stable")[evenly_spaced(len(images), count)]
    return class_sheet(images.pixels[rows], math.ceil(math.sqrt(count)), images.labels[rows].tolist(), images.classes)


def file_names(names: list[str], suffix: str) -> list[str]:
    """The extension is replaced, or kept where two names would collide, also on a file system that ignores case."""

    def key(name: str) -> str:
        return composed(name).casefold()

    replaced = [f"{name.removesuffix(PurePosixPath(name).suffix)}.{suffix}" for name in names]
    claims = Counter(map(key, replaced))
    taken = {name for name, count in claims.items() if count == 1}
    for row, name in enumerate(names):
        if claims[key(replaced[row])] > 1:
            replaced[row], copy = f"{name}.{suffix}", 1
            while key(replaced[row]) in taken:
                copy += 1
                replaced[row] = f"{name}.{copy}.{suffix}"
            taken.add(key(replaced[row]))
    return replaced


def files_for(images: ImageSet, folder: Path, suffix: str) -> list[Path]:
    return [folder / name for name in file_names(list(images.names()), suffix)]
