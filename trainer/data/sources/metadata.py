"""Labels from `metadata.csv` and `metadata.jsonl` files, whose paths are relative to their own folder."""

import csv
import io
import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Skipped, reading
from trainer.data.sources import columns
from trainer.data.sources.layout import folder_of
from trainer.data.sources.walk import File
from trainer.errors import UserError
from trainer.text import composed, listed, printable, without_secrets

METADATA = re.compile(r"(^|/)metadata\.(csv|tsv|jsonl)$", re.IGNORECASE)
FILE_COLUMNS = ("filename", "file", "filepath", "path", "image", "imagepath", "imagename", "imagefilename")
TWO_CELLS = re.compile(r"\w[^\w,;\t|]*[,;\t|]\W*\w")
Rows = Iterator[tuple[int, dict[str, Any]]]


def csv_rows(text: str, table: str) -> Rows:
    """The header is the first line with two cells, which passes over a title and Excel's `sep=;`."""
    lines = io.StringIO(text).readlines()
    start = next((number for number, line in enumerate(lines) if TWO_CELLS.search(line)), 0)
    lines[:start] = [""] * start  # blanked, so that line numbers stay true
    delimiter = max(",;\t|", key="".join(lines[: start + 1]).count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells == header:
                continue
            if not header:
                header = cells
                if repeated := {name for name in header if name and header.count(name) > 1}:
                    raise UserError(f"{table} has more than one column called {listed(repeated)}")
            elif any(cells[len(header) :]):
                raise UserError(
                    f"{table}, line {reader.line_num}: {len(cells)} cells under a header of {len(header)} "
                    f"({listed(header)}). The header must come first, and a cell with {delimiter!r} in it needs quotes"
                )
            else:
                yield reader.line_num, dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise UserError(f"{table}, line {reader.line_num}: {error}; check the quotes") from None


def json_rows(text: str, table: str) -> Rows:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except ValueError as error:
                raise UserError(f"{table}, line {number}: expected one JSON object a line ({error})") from None
            if not isinstance(row, dict):
                raise UserError(f"{table}, line {number}: expected one JSON object a line")
            yield number, row


def read_text(file: File, table: str) -> str:
    with reading(table, Exception):  # each archive format has errors of its own
        content = file.read()
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise UserError(f"{table} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8)") from None
    if "\0" in text:
        raise UserError(f"{table} holds NUL bytes, as UTF-16 does. Save it as UTF-8 (in Excel: CSV UTF-8)")
    return text


class Metadata:
    def __init__(self, files: list[File], options: DatasetConfig) -> None:
        self.labels: dict[str, str | None] = {}
        self.claimed: set[str] = set()
        self.tables: list[str] = []
        self.notes: list[str] = []
        for file in files:
            self.add(file, options)

    def add(self, file: File, options: DatasetConfig) -> None:
        table = printable(file.name)
        text = read_text(file, table)
        rows = json_rows if file.name.lower().endswith(".jsonl") else csv_rows
        names = dict.fromkeys(name for _, row in rows(text, table) for name in row if name)
        if not names:
            raise UserError(f"{table} has no rows under a header. Fill it in, or ignore it with --dataset.labels off")
        candidates = columns.named(names, ["filename"]) or columns.named(names, FILE_COLUMNS)
        file_column = columns.choose_column(table, names, options.image_column, candidates, columns.IMAGE_FLAG)
        if file_column is None:
            raise UserError(
                f"{table} needs a header with a file_name column, or {columns.IMAGE_FLAG}. It has: {listed(names)}"
            )
        candidates = columns.named(names, columns.LABEL_NAMES)
        label_column = columns.choose_column(table, names, options.label_column, candidates, columns.LABEL_FLAG)
        if label_column is None:
            self.notes.append(columns.no_labels_note(table, [name for name in names if name != file_column]))
            return
        self.tables.append(table)
        self.notes.append(f"Labels are from the column {label_column} of {table}")
        for number, row in rows(text, table):
            place = f"{table}, line {number}"
            label = columns.label_text(row.get(label_column), place)
            path = str(row.get(file_column) or f"({place})").strip().replace("\\", "/")
            name = composed(posixpath.normpath(folder_of(file.name) + without_secrets(path)))
            if self.labels.setdefault(name, label) != label:
                raise UserError(printable(f"{place}: {name} is labelled both {self.labels[name]!r} and {label!r}"))

    def claim(self, name: str) -> str | None:
        if (name := composed(name)) in self.labels:
            self.claimed.add(name)
        return self.labels.get(name)

    def unclaimed(self) -> Iterator[Skipped]:
        if self.labels and not self.claimed:
            raise UserError(
                f"no row of {listed(self.tables)} names an image, such as {printable(next(iter(self.labels)))}. Paths "
                "need their extension, and start from the table's own folder. --dataset.labels off ignores the table"
            )
        for name, label in self.labels.items():
            if name not in self.claimed:
                yield Skipped(name, f"labelled {label!r}, but there is no such image", "missing")
