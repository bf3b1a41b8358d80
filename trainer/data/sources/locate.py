"""What the user's `--data` means, and which reader it needs."""

import logging
import os
import re
import zipfile
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path

import xxhash

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Contents, Skipped, Source, reading
from trainer.data.framing import Framing
from trainer.data.sources.butterflies import butterflies
from trainer.data.sources.hub import hub_source
from trainer.data.sources.image_files import read_files
from trainer.data.sources.layout import in_other_split, shard_split
from trainer.data.sources.metadata import METADATA
from trainer.data.sources.tars import read_tars
from trainer.data.sources.walk import File, file_stamp, identify, walk_folder, walk_zip
from trainer.errors import UserError
from trainer.text import HUB_ID, cause, printable, without_secrets

logger = logging.getLogger(__name__)
TAR = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz)$", re.IGNORECASE)
PARQUET = re.compile(r"(?<!metadata)\.parquet$", re.IGNORECASE)
SAVED_TO_DISK = re.compile(r"\.arrow$|(^|/)(state|dataset_info|dataset_dict)\.json$")
MOST_ILLUSTRATIONS = 5  # a folder of shards may hold a few pictures for its README
HUB_URL = re.compile(rf"(?:hf://|https://(?:huggingface|hf)\.co/)datasets/({HUB_ID})/?")
FILE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".parquet", ".csv", ".jsonl")
Located = tuple[str, Callable[[], Source]]
"""A title that identifies a source, and the function that looks at what it holds now."""
PYTHON_NAME = re.compile(r"[a-z]+-[0-9a-f]{8}@python")
OFFERS: list[tuple[str, Callable[[Framing, DatasetConfig], Source]]] = []
"""The data that is inside a `memory.offered` block now, by name."""


def locate(source: str | Located | None, framing: Framing, options: DatasetConfig) -> Located:
    if isinstance(source, tuple):
        return source
    if source is None:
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
    path = Path(source).expanduser()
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
    if options.name or options.revision:
        logger.warning(f"--dataset.name and --dataset.revision are for the Hub; all of {printable(str(path))} is read.")
    with reading(path):
        return folder_source(path, options) if path.is_dir() else file_source(path, options)


def file_source(path: Path, options: DatasetConfig) -> Source:
    status, title = path.stat(), printable(str(path))
    if not path.is_file():
        raise UserError(f"{title} is neither a folder nor a regular file")
    file = identify(path.name, status.st_size, "", lambda: path.open("rb"))

    def read() -> Contents:
        if isinstance(file, Skipped):
            raise UserError(f"cannot read {title}: {file.reason}")
        if file.is_image:
            return read_files(lambda: [file], options)
        if path.suffix.lower() == ".parquet" or TAR.search(path.name):
            return read_shards([file], path.parent, options, is_alone=True)
        if path.suffix.lower() == ".zip" or zipfile.is_zipfile(path):
            try:
                return read_files(partial(walk_zip, zipfile.ZipFile(path)), options)
            except zipfile.BadZipFile as error:
                raise UserError(f"cannot read {title}, which may be cut short: {cause(error)}") from None
        hint = "; give the folder that holds it" if METADATA.search(path.name) else ""
        raise UserError(f"{title} is not a folder, an image, a zip, a tar or a Parquet file{hint}")

    return Source(file_stamp(status), read)


def folder_source(folder: Path, options: DatasetConfig) -> Source:
    stamp, images = xxhash.xxh3_128(), 0
    tars, parquets, has_arrow = [], [], False
    for file in walk_folder(folder):
        if isinstance(file, Skipped):
            stamp.update(os.fsencode(f"{file}\0"))
            continue
        if file.is_image:
            images += 1
        elif TAR.search(file.name):
            tars.append(file)
        elif PARQUET.search(file.name):
            parquets.append(file)
        elif SAVED_TO_DISK.search(file.name):
            has_arrow |= file.name.endswith(".arrow")
        elif not METADATA.search(file.name):
            file = file._replace(stamp="")  # a log that grows beside the images changes nothing
        stamp.update(os.fsencode(f"{file.name}\0{file.stamp}\0"))

    def read() -> Contents:
        if has_arrow and any((folder / name).exists() for name in ("state.json", "dataset_dict.json")):
            from trainer.data.sources.tables import read_saved

            return read_saved(folder, options)
        if parquets and images <= MOST_ILLUSTRATIONS:
            return read_sharded_folder(folder, parquets, options)
        # An archive beside a few photos is their backup, unless it is numbered as shards are.
        if tars and (not images or (images <= MOST_ILLUSTRATIONS and all(map(is_numbered, tars)))):
            return read_sharded_folder(folder, tars, options)
        return read_files(partial(walk_folder, folder), options)

    return Source(stamp.hexdigest(), read)


def is_numbered(tar: File) -> bool:
    return bool(re.search(r"(^|\D)0\d*\.tar", tar.name))


def read_shards(shards: list[File], folder: Path, options: DatasetConfig, is_alone: bool) -> Contents:
    if TAR.search(shards[0].name):
        return read_tars(shards, options, is_alone)
    from trainer.data.sources.tables import read_parquet

    return read_parquet(shards, folder, options, is_alone)


def read_sharded_folder(folder: Path, shards: list[File], options: DatasetConfig) -> Contents:
    names = [shard.name for shard in shards]
    split, chosen, notes = shard_split(names, options.split)
    contents = read_shards([shard for shard in shards if shard.name in chosen], folder, options, is_alone=False)

    def left_out(file: File | Skipped) -> Skipped:
        if isinstance(file, Skipped):
            return file
        if file.name in names:
            return in_other_split(file.name, split)
        return Skipped(file.name, "a loose image beside the shards") if file.is_image else file.unused()

    others = (left_out(file) for file in walk_folder(folder) if file[0] not in chosen)
    contents.entries = chain(contents.entries, others)
    contents.notes[:0] = notes
    return contents
