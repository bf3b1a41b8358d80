"""The rows of a table: CSV and its kin, JSON, JSON Lines, Parquet or a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from trainer.data.entries import reading
from trainer.data.formats import SUFFIX
from trainer.data.sources import columns
from trainer.data.sources.walk import File
from trainer.errors import UserError
from trainer.text import listed, printable

FILE_COLUMNS = (
    ("filename",),
    ("file", "filepath", "path", "image", "imagepath", "imagename", "imagefilename", "filenames", "img", "imgpath"),
    ("imageid", "imgid", "imgname", "imagefile", "fileid", "photoid"),
    ("id",),
)
"""The names of the column that names the images, from the surest down."""
METADATA = re.compile(r"(^|/)metadata\.(csv|tsv|jsonl|parquet)$", re.IGNORECASE)
DELIMITERS = ",;\t|"
TWO_CELLS = re.compile(r"\w[^\w,;\t|]*[,;\t|]\W*\w")
MOST_TITLE_LINES = 20
Lines = Iterator[tuple[int, list[str]]]
Rows = Iterator[tuple[int, dict[str, Any]]]
"""Each with the number of its line."""


def header_place(lines: Iterable[list[str]]) -> int:
    """The first line of several cells that names a file column, or else the first such. This passes over titles."""
    wide = {place: cells for place, cells in enumerate(islice(lines, MOST_TITLE_LINES)) if sum(map(bool, cells)) > 1}
    known = [name for names in FILE_COLUMNS for name in names]
    for place, cells in wide.items():
        if any(map(SUFFIX.search, cells)):
            break
        if columns.named(cells, known):
            return place
    return next(iter(wide), 0)


def delimited_lines(text: str, table: str) -> Lines:
    lines = io.StringIO(text).readlines()
    if table.lower().endswith(".txt") and not any(map(TWO_CELLS.search, lines[:MOST_TITLE_LINES])):
        start = header_place(map(str.split, lines))
        yield from enumerate(map(str.split, lines[start:]), start + 1)
        return
    start = header_place([cell.strip(' "\n') for cell in re.split(f"[{DELIMITERS}]", line)] for line in lines)
    lines[:start] = [""] * start  # blanked, so that line numbers stay true
    delimiter = max(DELIMITERS, key="".join(lines[: start + 1]).count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        yield from ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    except csv.Error as error:
        raise UserError(f"{table}, line {reader.line_num}: {error}; check the quotes") from None


def sheet_lines(content: bytes, table: str) -> Lines:
    """Of the first sheet with two columns or more, which passes over a cover."""
    from python_calamine import CalamineError, CalamineWorkbook

    with reading(table, CalamineError):
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names]
        cells = max(sheets, key=lambda sheet: min(2, sheet.width)).to_python(skip_empty_area=False)
    lines = [[columns.label_text(cell, table) or "" for cell in line] for line in cells]
    yield from islice(enumerate(lines, 1), header_place(lines), None)


def under_header(lines: Lines, table: str) -> Rows:
    header: list[str] = []
    is_first_row = True
    for number, cells in lines:
        if not any(cells) or cells == header:
            continue
        if not header and SUFFIX.search(cells[0]) and not METADATA.search(table):  # a bare list, as Caffe's were
            header = ["file_name", *(["label"] if len(cells) == 2 else map(str, range(2, len(cells) + 1)))]
        elif not header:
            header = cells
            if repeated := {name for name in header if name and header.count(name) > 1}:
                raise UserError(f"{table} has more than one column called {listed(repeated)}")
            continue
        is_named = any(columns.named(header, names) for names in FILE_COLUMNS) if is_first_row else True
        if not is_named and len(cells) == len(header) + 1 and SUFFIX.search(cells[0]):
            header = ["image_id", *header]  # CelebA's lists and R's tables leave the first column unnamed
        if any(cells[len(header) :]):
            raise UserError(
                f"{table}, line {number}: {len(cells)} cells under a header of {len(header)} ({listed(header)}). "
                "The header must come first, and a cell with the separator in it needs quotes"
            )
        is_first_row = False
        yield number, dict(zip(header, cells + [""] * len(header), strict=False))


def json_lines(text: str, table: str) -> Rows:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except ValueError as error:
                raise UserError(f"{table}, line {number}: expected one JSON object a line ({error})") from None
            if not isinstance(row, dict):
                raise UserError(f"{table}, line {number}: expected one JSON object a line")
            yield number, row


def json_rows(text: str, table: str) -> Rows:
    """A list of objects, an object with a label or a row for each name, or StyleGAN's list of pairs under `labels`."""
    try:
        content = json.loads(text)
    except ValueError as error:
        if getattr(error, "msg", "") != "Extra data":
            raise UserError(f"{table} is not JSON: {error}") from None
        yield from json_lines(text, table)
        return
    if isinstance(content, dict):
        content = (content["labels"] or []) if "labels" in content else [list(pair) for pair in content.items()]
    for number, row in enumerate(content if isinstance(content, list) else [content], 1):
        if isinstance(row, list) and len(row) == 2:
            row = {"file_name": row[0]} | (row[1] if isinstance(row[1], dict) else {"label": row[1]})
        if not isinstance(row, dict):
            raise UserError(f"{table}: expected a list of objects, or an object with a label for each file name")
        yield number, row


def parquet_rows(content: bytes, table: str) -> Rows:
    import pyarrow.parquet

    with reading(table, pyarrow.ArrowException):
        batches = pyarrow.parquet.ParquetFile(io.BytesIO(content)).iter_batches(1024)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def as_text(content: bytes, table: str) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise UserError(f"{table} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8)") from None
    if "\0" in text:
        raise UserError(f"{table} holds NUL bytes, as UTF-16 does. Save it as UTF-8 (in Excel: CSV UTF-8)")
    return text


def rows_of(file: File) -> Rows:
    table, suffix = printable(file.name), file.name.rpartition(".")[2].lower()
    with reading(table, Exception):  # each archive format has errors of its own
        content = file.read()
    if suffix == "parquet":
        return parquet_rows(content, table)
    if suffix in ("xls", "xlsx", "xlsm", "ods"):
        return under_header(sheet_lines(content, table), table)
    text = as_text(content, table)
    if suffix in ("json", "jsonl", "ndjson"):
        return json_rows(text, table) if suffix == "json" else json_lines(text, table)
    return under_header(delimited_lines(text, table), table)
