"""The full account of an image set, for people and for programs."""

from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.entries import Remark
from trainer.data.image_set import ImageSet
from trainer.text import counted


def as_json(images: ImageSet, sheet: Path | None) -> dict[str, Any]:
    def names(rows: np.ndarray) -> list[str]:
        return [images.name(row) for row in rows]

    return {
        "used": len(images),
        "shape": images.pixels.shape[1:],
        "classes": images.classes,
        "class_counts": images.class_counts(),
        "skipped": [entry._asdict() for entry in images.skipped("unreadable", "ignored")],
        "labels_without_image": [entry.file for entry in images.skipped("missing")],
        "unlabelled": names(images.unlabelled_rows()),
        "duplicates": names(images.duplicate_rows()),
        "upscaled": names(images.remarked_rows(Remark.UPSCALED)),
        "nearly_black": names(images.remarked_rows(Remark.DIM)),
        "notes": images.notes,
        "trainable": images.objection() is None,
        "contact_sheet": sheet and str(sheet),
    }


def as_lines(images: ImageSet, sheet: Path | None) -> list[str]:
    _, height, width, channels = images.pixels.shape
    classes = counted(len(images.classes), "class") if images.classes else "no classes"
    lines = [
        f"{counted(len(images), 'image')} used, at {height}x{width} with {counted(channels, 'channel')}; {classes}"
    ]
    lines += [f"{count:>9,}  {name}" for name, count in images.class_counts().items()]
    lines += images.summary(limit=None)
    if problem := images.objection():
        lines.append(f"Training would stop: {problem}")
    if sheet:
        lines.append(f"Contact sheet: {sheet}")
    return lines
