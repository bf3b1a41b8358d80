"""What a run is told of its images besides their classes. It keeps that beside its list, so no edit alters it."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from trainer.config.run import Config
from trainer.data.batches import Examples
from trainer.data.captions import Captions
from trainer.data.image_set import ImageSet
from trainer.data.patches import Neighbours
from trainer.data.sources import columns
from trainer.errors import UserError
from trainer.files import replacing
from trainer.text import counted, listed

logger = logging.getLogger(__name__)
Cells = dict[str, np.ndarray]
"""By column: each image's text, or None."""


@dataclass(frozen=True)
class Conditions:
    """Of the training images or of the held-out ones, in their order."""

    cells: Cells = field(default_factory=dict)
    pairs: ImageSet | None = None
    pair_rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    pair_neighbours: Neighbours | None = None
    attributes: np.ndarray | None = None
    captions: Captions | None = None
    """These two are the cells as the model takes them."""

    def added_to(self, examples: Examples) -> Examples:
        paired = None
        if self.pairs is not None:
            paired = Examples(self.pairs.pixels, self.pair_rows, examples.labels, neighbours=self.pair_neighbours)
        others = {} if self.attributes is None else {"attributes": self.attributes}
        return replace(examples, others=others, paired=paired, captions=self.captions)

    def described(self, index: int) -> str:
        return ", ".join(f"{name}: {cells[index]}" for name, cells in self.cells.items() if cells[index])


def pairs_file(images_file: Path) -> Path:
    return images_file.with_suffix(".pairs.jsonl")


def cells_file(images_file: Path) -> Path:
    return images_file.with_suffix(".cells.jsonl")


def own_name(images: ImageSet, column: str) -> str | None:
    """The column's name as the source spells it, or None if it has no such column."""
    return (
        column if column in images.columns else next(iter(columns.named(images.columns, [columns.plain(column)])), None)
    )


def require_columns(config: Config, images: ImageSet) -> None:
    for column in config.condition.cell_columns:
        if not own_name(images, column):
            flag = "--condition.text" if column == config.condition.text else "--condition.columns"
            has = f"It has: {listed(images.columns)}" if images.columns else "Add a metadata.csv or --dataset.table"
            unused = "".join(f". {note}" for note in images.notes if note.startswith("A table is not used"))
            raise UserError(f"{images.source} has no column {column!r} for {flag}. {has}{unused}")


def cells_of(config: Config, images: ImageSet, rows: np.ndarray) -> Cells:
    spellings = {name: own_name(images, name) or name for name in config.condition.cell_columns}
    cells = images.cells(spellings.values())
    return {name: np.array(cells[own], object)[rows] for name, own in spellings.items()}


def write_cells(file: Path, parts: Sequence[Cells]) -> None:
    with replacing(file) as partial, partial.open("w") as lines:
        for cells in parts:
            lines.writelines(
                f"{json.dumps(dict(zip(cells, row, strict=True)))}\n" for row in zip(*cells.values(), strict=True)
            )


def read_cells(config: Config, file: Path, count: int) -> Cells:
    """Of the `count` images on the run's list."""
    cells = {name: np.empty(count, object) for name in config.condition.cell_columns}
    try:
        if cells:
            with file.open("rb") as lines:
                for place, row in zip(range(count), map(json.loads, lines), strict=True):
                    for name, column in cells.items():
                        column[place] = row[name]
    except (FileNotFoundError, LookupError, TypeError, ValueError):
        raise UserError(f"{file}, the list of the run's captions and attributes, is missing or damaged") from None
    return cells


def report_edits(config: Config, kept: Cells, images: ImageSet, rows: np.ndarray) -> None:
    """Copies of one file can have different cells, so pairs are compared, not rows."""
    for name, cells in cells_of(config, images, np.arange(len(images))).items():
        now = set(zip(images.ids.tolist(), cells, strict=True))
        edited = sum(pair not in now for pair in zip(images.ids[rows].tolist(), kept[name], strict=True))
        if edited and own_name(images, name):
            logger.warning(
                "The column %r has changed for %s. The run keeps to its own.", name, counted(edited, "image")
            )
