"""Images in Arrow tables: Parquet files, `save_to_disk` folders and Hub data sets."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Contents, Encoded, Skipped, reading
from trainer.data.sources import columns
from trainer.data.sources.archives import seekable
from trainer.data.sources.splits import choose_split, require_no_split, split_note
from trainer.data.sources.walk import File
from trainer.errors import UserError
from trainer.text import listed, printable

ROWS_AT_ONCE = 64


def holds_bytes(feature: Any) -> bool:
    """Parquet from other tools lacks the Image type, and has the bytes alone or in a struct."""
    inner = feature.get("bytes") if isinstance(feature, dict) else feature
    return getattr(inner, "dtype", None) in ("binary", "large_binary")


def image_columns(features: Any) -> list[str]:
    typed = [name for name, feature in features.items() if isinstance(feature, datasets.Image)]
    return typed or [name for name, feature in features.items() if holds_bytes(feature)]


def holds_values(feature: Any) -> bool:
    """Text, numbers, classes, or a list of those."""
    inner = getattr(feature, "feature", feature)
    return isinstance(inner, datasets.Value | datasets.ClassLabel) and not holds_bytes(inner)


class Table:
    """Rows are read as plain Arrow values, so that `datasets` decodes nothing."""

    def __init__(self, title: str, features: Any, options: DatasetConfig, notes: list[str]) -> None:
        self.title = title
        image = columns.choose_column(
            title, features, options.image_column, image_columns(features), columns.IMAGE_FLAG
        )
        if image is None:
            raise UserError(
                f"{title} has no column of images. If one holds their paths, give {columns.IMAGE_FLAG} one of: "
                f"{listed(features)}"
            )
        self.image, self.label = image, None
        if options.labels:
            typed = [name for name, feature in features.items() if isinstance(feature, datasets.ClassLabel)]
            candidates = typed or columns.named(features, columns.LABEL_NAMES)
            self.label = columns.choose_column(title, features, options.label_column, candidates, columns.LABEL_FLAG)
            if self.label:
                note = f"Labels are from the column {self.label}"
            else:
                others = [name for name in features if name != image]
                note = columns.no_labels_note("the table", others) if others else ""
            if note and note not in notes:
                notes.append(note)
        self.columns = [name for name in features if name in (image, self.label) or holds_values(features[name])]
        self.names = {
            name: columns.class_names(each.names) for name, each in features.items() if hasattr(each, "names")
        }
        self.class_names = self.names.get(self.label, {})

    def cells(self, row: dict[str, Any]) -> dict[str, str]:
        numbered = ((name, row[name]) for name in self.names if isinstance(row.get(name), int))
        return columns.kept_cells(row | {name: self.names[name].get(at, at) for name, at in numbered}, self.image)

    def entries(self, batches: Iterable[Any], prefix: str, base: Path | None) -> Iterator[Encoded | Skipped]:
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            name, cell = f"{prefix}{number:06d}", row[self.image]
            label = columns.label_text(row.get(self.label), f"{self.title}, row {number}", self.class_names)
            content = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
            if isinstance(content, bytes):
                yield Encoded.of(name, label, content, self.cells(row))
            elif isinstance(content, str) and "://" in content:
                yield Skipped(name, "a URL; download the images first", "unreadable")
            elif isinstance(content, str) and base and (file := base / content).is_file():
                yield Encoded(name, label, file.stat().st_size, file.read_bytes, self.cells(row))
            elif isinstance(content, str):
                yield Skipped(name, f"there is no file {base / content if base else content}", "unreadable")
            else:
                yield Skipped(name, "the row has no image", "unreadable")


def read_shards(shards: list[File], base: Path | None, options: DatasetConfig, declared: dict[str, Any]) -> Contents:
    """Parquet or Arrow files. `declared` holds the types that a data set's card gives its columns."""
    columns.require_no_table(options, printable(shards[0].name))
    notes: list[str] = []

    def count_rows(shard: File) -> int:
        with reading(shard.name, pyarrow.ArrowException), seekable(shard) as stream:
            if shard.name.endswith(".arrow"):
                return sum(batch.num_rows for batch in pyarrow.ipc.open_stream(stream))
            return int(pyarrow.parquet.read_metadata(stream).num_rows)

    def table_of(shard: File, schema: Any) -> Table:
        features = datasets.Features.from_arrow_schema(schema)
        features.update({name: declared[name] for name in features if name in declared})
        return Table(printable(shard.name), features, options, notes)

    def entries() -> Iterator[Encoded | Skipped]:
        for shard in shards:
            with reading(shard.name, pyarrow.ArrowException), seekable(shard) as stream:
                if shard.name.endswith(".arrow"):
                    table = table_of(shard, (batches := pyarrow.ipc.open_stream(stream)).schema)
                else:
                    # Without a buffer size, a whole row group is read at once, and it can be gigabytes.
                    file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                    table = table_of(shard, file.schema_arrow)
                    batches = file.iter_batches(ROWS_AT_ONCE, columns=table.columns, use_threads=False)
                yield from table.entries(batches, f"{shard.name}/" if len(shards) > 1 else "", base)

    return Contents(sum(map(count_rows, shards)), entries(), notes)


def chosen_split(dataset: Any, options: DatasetConfig) -> tuple[Any, list[str]]:
    """From a `Dataset`, or a `DatasetDict` of splits; with the notes on the choice."""
    if isinstance(dataset, dict):
        split = choose_split(dataset, options.split)
        return dataset[split], [split_note(split, dataset)] if len(dataset) > 1 else []
    if options.split != str(dataset.split):
        require_no_split(options.split)
    return dataset, []


def read_dataset(dataset: Any, title: str, base: Path, options: DatasetConfig) -> Contents:
    columns.require_no_table(options, title)
    dataset, notes = chosen_split(dataset, options)
    table = Table(title, dataset.features, options, notes)
    batches = dataset.select_columns(table.columns).with_format("arrow").iter(ROWS_AT_ONCE)
    return Contents(len(dataset), table.entries(batches, "", base), notes)


def read_saved(folder: Path, options: DatasetConfig) -> Contents:
    with reading(folder, pyarrow.ArrowException, ValueError, KeyError):
        dataset = datasets.load_from_disk(str(folder))
    return read_dataset(dataset, printable(str(folder)), folder, options)
