"""Which tables describe the image files, and which row belongs to which image."""

import io
import json
import posixpath
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Skipped
from trainer.data.formats import SUFFIX
from trainer.data.sources import columns
from trainer.data.sources.layout import without_archives
from trainer.data.sources.splits import kind_of
from trainer.data.sources.table_files import FILE_COLUMNS, METADATA, rows_of
from trainer.data.sources.walk import File, file_stamp, folder_of, folders_above
from trainer.errors import UserError
from trainer.files import expanded
from trainer.text import composed, listed, printable, without_secrets

ELSEWHERE = re.compile(r"/|~|\w+:/")  # the start of a path on another machine
MOST_TABLES_TRIED = 32


def table_on_disk(options: DatasetConfig) -> Path | None:
    return path if options.table and (path := expanded(options.table)).is_file() else None


def table_stamp(options: DatasetConfig) -> str:
    return file_stamp(path.stat()) if (path := table_on_disk(options)) else ""


def is_stylegan(file: File) -> bool:
    """StyleGAN's and EDM's tools write the labels, or null, into dataset.json."""
    if file.name.rpartition("/")[2] == "dataset.json":
        with suppress(ValueError, LookupError, TypeError):
            return all(isinstance(pair, list) for pair in json.loads(file.read())["labels"] or [])
    return False


def has_column(file: File, column: str) -> bool:
    with suppress(UserError, StopIteration):
        return bool(columns.named(next(rows_of(file))[1], [columns.plain(column)]))
    return False


def named_table(candidates: list[File], options: DatasetConfig) -> File:
    if path := table_on_disk(options):
        return File(path.name, 0, "", partial(io.FileIO, path), is_image=False)
    wanted = composed(posixpath.normpath(str(options.table).replace("\\", "/")))
    found = [file for file in candidates if composed(f"/{file.name}").endswith(f"/{wanted}")]
    found = [file for file in found if composed(file.name) == wanted] or found
    if len(found) == 1:
        return found[0]
    choice = f". The data has: {listed([file.name for file in found or candidates])}" if candidates else ""
    raise UserError(f"--dataset.table {printable(wanted)} names {'several files' if found else 'no file'}{choice}")


def table_with_column(candidates: list[File], column: str) -> File:
    found = [file for file in candidates[:MOST_TABLES_TRIED] if has_column(file, column)]
    if len(found) == 1:
        return found[0]
    choice = f" one of: {listed([file.name for file in found or candidates])}" if candidates else ""
    problem = "several tables" if found else "no table or sample"
    raise UserError(f"{columns.LABEL_FLAG} {column!r} is in {problem} of the data. Give --dataset.table{choice}")


def loosely(path: str) -> str:
    """Without an image's extension, and without the leading zeros that a spreadsheet takes from a number."""
    return re.sub(r"(^|/)0*(\d+)(\.0+)?$", r"\1\2", SUFFIX.sub("", path))


@dataclass(slots=True)
class Row:
    name: str
    label: str | None
    header: tuple[str, ...]
    cells: tuple[str, ...]
    split: str
    """The kind of split that its table is named for, or else the training one."""
    fit: tuple[int, ...] = (sys.maxsize,)
    """Of the image that it names best; lower is better."""
    image: str | None = None
    rival: str | None = None


class Metadata:
    """A row names an image by its path from the table's folder, or else by the end of its path, or that loosely."""

    def __init__(self, options: DatasetConfig) -> None:
        self.options = options
        self.rows: dict[str, Row] = {}
        """By the path from the top of the source."""
        self.endings: dict[str, tuple[dict[str, Row], dict[str, Row]]] = {}
        """For each folder that a table describes, its rows by id and by loose id."""
        self.tables: list[str] = []
        self.has_labels = False
        self.notes: list[str] = []

    def add(self, file: File, scope: str) -> None:
        """`scope` is the folder whose images the table may name by less than their path."""
        table, options = printable(file.name), self.options
        names = dict.fromkeys(name for _, row in rows_of(file) for name in row if name)
        if not names and is_stylegan(file):
            self.has_labels = True
            self.notes.append(f"{table} says that the images have no labels")
            self.tables.append(file.name)
            return
        if not names:
            raise UserError(f"{table} has no rows under a header. Fill it in, or ignore it with --dataset.labels off")
        file_column, label_column = self.file_column(file, list(names)), None
        if options.labels:
            candidates = columns.named(names, columns.LABEL_NAMES)
            label_column = columns.choose_column(table, names, options.label_column, candidates, columns.LABEL_FLAG)
            note = columns.no_labels_note(table, [name for name in names if name != file_column])
            self.notes.append(f"Labels are from the column {label_column} of {table}" if label_column else note)
        self.has_labels |= label_column is not None
        self.tables.append(file.name)
        header = tuple(name for name in names if name != file_column)
        folder, by_id = composed(without_archives(folder_of(file.name))), {}
        split = kind_of(file.name) or "train"
        for number, cells in rows_of(file):
            place = f"{table}, line {number}"
            label = columns.label_text(cells.get(label_column), place) if label_column else None
            path = (columns.cell_text(cells.get(file_column)) or f"({place})").replace("\\", "/")
            path = composed(posixpath.normpath(without_secrets(path)))
            name = posixpath.normpath(folder + path)
            kept = tuple(sys.intern(columns.cell_text(cells.get(column)) or "") for column in header)
            by_id[path] = row = self.rows.setdefault(name, Row(name, label, header, kept, split))
            if row.label != label:
                raise UserError(printable(f"{place}: {name} is labelled both {row.label!r} and {label!r}"))
        if label_column and not any(row.label for row in by_id.values()):
            self.notes.append(f"The column {label_column} of {table} is empty, so it gives no classes")
        if all(map(ELSEWHERE.match, by_id)):
            shared = len(folder_of(posixpath.commonprefix(list(by_id))))
            by_id = {path[shared:]: row for path, row in by_id.items()}
        exact, loose = self.endings.setdefault(composed(without_archives(scope)), ({}, {}))
        exact |= by_id
        loose |= {loosely(path): row for path, row in by_id.items()}

    def file_column(self, file: File, names: list[str]) -> str:
        table = printable(file.name)
        candidates = next(filter(None, (columns.named(names, each) for each in FILE_COLUMNS[:-1])), [])
        if not candidates and not any(map(SUFFIX.search, names)):
            first = next(rows_of(file))[1]
            candidates = [name for name in names if SUFFIX.search(str(first.get(name)))]
            candidates = candidates or columns.named(names, FILE_COLUMNS[-1])
        if column := columns.choose_column(table, names, self.options.image_column, candidates, columns.IMAGE_FLAG):
            return column
        raise UserError(
            f"{table} needs a header with a file_name column, or {columns.IMAGE_FLAG}. It has: {listed(names)}"
        )

    def best_row(self, image: str) -> tuple[int, Row] | None:
        """With how well it fits; 0 is exact."""
        name = composed(without_archives(image))
        if row := self.rows.get(name):
            return 0, row
        above = folders_above(name)
        scopes = [(depth, self.endings[folder]) for depth, folder in enumerate(above) if folder in self.endings]
        spellings = [(name, False), (SUFFIX.sub("", name), False), (loosely(name), True)]
        for fit, (path, is_loose) in enumerate(spellings, 1):
            for depth, (exact, loose) in reversed(scopes):  # the nearest table first
                for start in above[depth:]:
                    if row := (loose if is_loose else exact).get(path[len(start) :]):
                        return 2 * fit - (start == above[depth]), row
        return None

    def match(self, images: Iterable[tuple[str, bool]]) -> None:
        """Gives each row to one of the images, which come with whether they are read."""
        example, split_of = "", cache(kind_of)
        for image, is_read in images:
            example = example or (image if is_read else "")
            if found := self.best_row(image):
                row = found[1]
                # Kaggle's train/ and test/ often both count from 1.
                fit = found[0], split_of(folder_of(image)) not in ("", row.split), not is_read
                if fit < row.fit:
                    row.fit, row.image, row.rival = fit, image, None
                elif fit == row.fit and is_read and image != row.image:
                    row.rival = image
        tables = listed(self.tables, 3)
        for row in self.rows.values():
            if row.rival:
                raise UserError(
                    printable(f"{row.name} in {tables} fits both {row.image} and {row.rival}. ")
                    + "Write the folder and the extension in the table, or choose a folder with --dataset.folder"
                )
        if self.rows and example and not any(row.image and not row.fit[-1] for row in self.rows.values()):
            if unread := next((row.image for row in self.rows.values() if row.image), None):
                raise UserError(
                    f"the rows of {tables} name only images that are not read, such as {printable(unread)}. "
                    f"If they mean {printable(example)}, give its folder as the data; else give --dataset.labels off"
                )
            raise UserError(
                f"no row of {tables} names an image: it has {printable(next(iter(self.rows)))}, and the data has "
                f"{printable(example)}. Choose another column with {columns.IMAGE_FLAG}, or give --dataset.labels off"
            )

    def describe(self, image: str) -> tuple[str | None, dict[str, str]]:
        """Its label and its cells."""
        if not (self.rows and (found := self.best_row(image)) and (row := found[1]).image == image):
            return None, {}
        return row.label, {column: cell for column, cell in zip(row.header, row.cells, strict=True) if cell}

    def unclaimed(self) -> Iterator[Skipped]:
        for row in self.rows.values():
            if self.has_labels and not row.image:
                yield Skipped(row.name, f"labelled {row.label!r}, but there is no such image", "missing")


def is_metadata(file: File, options: DatasetConfig) -> bool:
    """Whether it is read without being named."""
    return bool(METADATA.search(file.name)) or (options.layout == "auto" and is_stylegan(file))
