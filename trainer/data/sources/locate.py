"""What the user's `--data` means, and which reader it needs."""

import io
import logging
import os
import re
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import xxhash

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Contents, Skipped, Source, reading
from trainer.data.formats import ARCHIVE, ARRAY, SHARD, TABLE, foreign_format
from trainer.data.framing import PICTURE_CHANNELS, Framing
from trainer.data.sources.archives import members
from trainer.data.sources.butterflies import butterflies
from trainer.data.sources.hub import hub_source
from trainer.data.sources.metadata import table_stamp
from trainer.data.sources.sidecars import is_sidecar, samples
from trainer.data.sources.tree import read_tree
from trainer.data.sources.walk import File, Tree, file_stamp, identify, walk_folder
from trainer.errors import UserError
from trainer.files import expanded
from trainer.text import HUB_ID, printable, without_secrets

logger = logging.getLogger(__name__)
DESCRIPTION = re.compile(r"(^|/)(README\.md|(state|dataset|dataset_info|dataset_dict)\.json|metadata\.\w+)$", re.I)
HUB_URL = re.compile(rf"(?:hf://|https://(?:huggingface|hf)\.co/)datasets/({HUB_ID})/?")
FILE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".parquet", ".npy", ".npz", ".csv", ".jsonl")
Located = tuple[str, Callable[[], Source]]
"""A title that identifies a source, and the function that looks at what it holds now."""
PYTHON_NAME = re.compile(r"[a-z]+-[0-9a-f]{8}@python")
OFFERS: list[tuple[str, Callable[[Framing, DatasetConfig], Source]]] = []
"""The data that is inside a `memory.offered` block now, by name."""


def locate(source: str | Located | None, framing: Framing, options: DatasetConfig) -> Located:
    if isinstance(source, tuple):
        return source
    if source is None:
        if options.keeps_depth or framing.fit == "patches" or framing.channels not in PICTURE_CHANNELS:
            raise UserError("the built-in butterflies are 8-bit pictures, drawn whole. Name other images with --data")
        return "the built-in butterflies", partial(butterflies, framing, options.labels)
    if PYTHON_NAME.fullmatch(source):
        if find := dict(OFFERS).get(source):
            return source, partial(find, framing, options)
        raise UserError(f"{source}: these images came from Python, and only trainer.fit can supply them")
    if "://" in source:
        if url := HUB_URL.fullmatch(without_secrets(source)):
            return url[1], partial(hub_source, url[1], options)
        raise UserError(
            f"{printable(without_secrets(source))}: only a Hub data set's URL can be read. Download the data first"
        )
    path = expanded(source)
    with reading(source):
        if source and path.exists():
            path = path.resolve()
            return printable(str(path)), partial(local_source, path, options)
    # Where `data/` is a folder here, `data/phtos` is a slip of the hand, and no business of the Hub's.
    could_be_hub = re.fullmatch(HUB_ID, source) and not source.lower().endswith(FILE_SUFFIXES)
    if could_be_hub and not path.parent.is_dir():
        return source, partial(hub_source, source, options)
    hint = f" (for the Hub data set, write hf://datasets/{source})" if could_be_hub else ""
    if re.fullmatch(r"[\w-]+", source):
        hint = " (a Hub data set is written OWNER/NAME)"
    raise UserError(f"{printable(source) or 'an empty path'}: no such folder or file exists{hint}")


def local_source(path: Path, options: DatasetConfig) -> Source:
    if options.revision:
        logger.warning(f"--dataset.revision is for the Hub; {printable(str(path))} is read as it is.")
    with reading(path):
        stamp, read = folder_source(path, options) if path.is_dir() else file_source(path, options)
        return Source(stamp + table_stamp(options), read)


def file_source(path: Path, options: DatasetConfig) -> Source:
    status, title = path.stat(), printable(str(path))
    if not path.is_file():
        raise UserError(f"{title} is neither a folder nor a regular file")
    file = identify(path.name, status.st_size, "", partial(io.FileIO, path))

    def read() -> Contents:
        if isinstance(file, Skipped):
            raise UserError(f"cannot read {title}: {file.reason}")
        if file.is_image or SHARD.search(path.name) or ARRAY.search(path.name):
            return read_tree(Tree(lambda: [file], folder=path.parent), options)
        if advice := file.advice or foreign_format(path.name):
            raise UserError(f"{title} is {advice}")
        if TABLE.search(path.name):
            raise UserError(f"{title} is a table. Give the images as the data, and this as --dataset.table")
        if not (ARCHIVE.search(path.name) or zipfile.is_zipfile(path)):
            raise UserError(f"{title} is not a folder, an image, an array, a zip, a tar or a Parquet file")
        notes: list[str] = []
        files = members(file, notes)
        return read_tree(Tree(lambda: files, notes), options)

    return Source(file_stamp(status), read)


def folder_source(folder: Path, options: DatasetConfig) -> Source:
    """The stamp covers the content of each file that may be read, so a log that grows beside them changes nothing."""
    stamp, may_use_any_table = xxhash.xxh3_128(), bool(options.table or options.label_column)

    def may_be_read(name: str, is_beside_others: bool) -> bool:
        is_table = may_use_any_table and TABLE.search(name)
        describes = is_beside_others and is_sidecar(name, options.label_column)
        return bool(is_table or describes) or any(kind.search(name) for kind in (ARCHIVE, ARRAY, SHARD, DESCRIPTION))

    for sample in samples(walk_folder(folder)):
        for file in sample:
            if isinstance(file, File):
                is_read = file.is_image or may_be_read(file.name, len(sample) > 1)
                stamp.update(os.fsencode(f"{file.name}\0{file.stamp if is_read else ''}\0"))
            else:
                stamp.update(os.fsencode(f"{file}\0"))

    def read() -> Contents:
        if (folder / "dataset_dict.json").exists() or (
            (folder / "state.json").exists() and any(folder.glob("*.arrow"))
        ):
            from trainer.data.sources.tables import read_saved

            return read_saved(folder, options)
        return read_tree(Tree(partial(walk_folder, folder), folder=folder), options)

    return Source(stamp.hexdigest(), read)
