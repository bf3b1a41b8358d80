"""Choosing a table's columns, and reading a label from a cell."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from trainer.config.dataset import DatasetConfig
from trainer.errors import UserError
from trainer.text import listed

LABEL_NAMES = ("label", "labels", "class", "classname", "category", "cls")
LABEL_FLAG = "--dataset.label-column"
IMAGE_FLAG = "--dataset.image-column"


class SeveralColumnsError(UserError):
    def __init__(self, message: str, columns: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.columns = columns


def plain(column: str) -> str:
    """`File Name`, `file_name` and `filename` are one name."""
    return re.sub(r"[\W_]", "", column.casefold())


def named(columns: Collection[str], names: Collection[str]) -> list[str]:
    return [column for column in columns if plain(column) in names]


def choose_column(
    table: str, columns: Collection[str], wanted: str | None, candidates: Sequence[str], flag: str
) -> str | None:
    """The column that the user asked for, else the only candidate, else None."""
    if wanted is not None:
        candidates = [column for column in columns if column == wanted] or named(columns, [plain(wanted)])
        if not candidates:
            raise UserError(f"{table} has no column {wanted!r}. Give {flag} one of: {listed(columns)}")
    if len(candidates) > 1:
        message = f"{table} has several columns that fit. Give {flag} one of: {listed(candidates)}"
        raise SeveralColumnsError(message, candidates)
    return candidates[0] if candidates else None


def require_no_table(options: DatasetConfig, title: str) -> None:
    if options.table:
        raise UserError(f"--dataset.table labels image files by name, but {title} holds rows. Use {LABEL_FLAG}")


def no_labels_note(table: str, others: Collection[str]) -> str:
    return f"No labels were taken from {table}; {LABEL_FLAG} can name one of: {listed(others)}"


def class_names(classes: Any) -> dict[int, str | None]:
    """torchvision's ImageNet has several names for each class, and gives two classes the same one."""
    if not isinstance(classes, list | tuple | np.ndarray):
        return {}
    names = [str(name[0] if isinstance(name, tuple) else name) for name in classes]
    counts = Counter(names)
    return {-1: None} | {label: name if counts[name] == 1 else f"{name} {label}" for label, name in enumerate(names)}


def cell_text(value: object) -> str | None:
    """A cell of a column that is kept: text as it is, and a number or a list of plain values as JSON. Else None."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value  # type: ignore[attr-defined]
    if isinstance(value, str):
        return value.strip() or None
    parts = value if isinstance(value, list) else [value]
    is_plain = all(isinstance(part, str | int | float) for part in parts) and value == value
    return json.dumps(value, ensure_ascii=False) if is_plain else None


def kept_cells(row: Mapping[str, Any], *without: str | None) -> dict[str, str]:
    return {name: text for name, value in row.items() if name and name not in without and (text := cell_text(value))}


def label_text(value: object, place: str, names: Mapping[Any, str | None] | None = None) -> str | None:
    """Tools that meet one empty cell turn a column of whole numbers into 1.0, 2.0 and NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, list | tuple | dict | bytes | Image.Image):
        raise UserError(f"{place}: a label must be one name or number. Use {LABEL_FLAG}, or --dataset.labels off")
    if names and isinstance(value, int | float):
        value = names.get(value, value)
    if value is None or value != value:
        return None
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip()) or None
