"""WebDataset shards, and plain tars of images.

`datasets` takes a shard's fields from its first five samples, and so would lose the PNGs among JPEGs without a word.
"""

import io
import json
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Contents, Encoded, Skipped, reading
from trainer.data.formats import SUFFIX
from trainer.data.sources import columns
from trainer.data.sources.layout import Layout, folder_of, in_other_split
from trainer.data.sources.walk import HIDDEN, File, archive_name, identify, is_hidden, is_litter
from trainer.errors import UserError
from trainer.text import cause, printable


def members(shard: File, with_content: bool) -> Iterator[tuple[str, bytes | None]]:
    """In stored order, since a compressed tar cannot be read in any other. A link has no content."""
    damage = tarfile.TarError, EOFError, zlib.error
    with reading(shard.name, *damage), shard.open() as stream, tarfile.open(fileobj=stream) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            if not member.isdir() and not is_litter(name := archive_name(member.name)):
                content = archive.extractfile(member) if with_content and member.isfile() else None
                yield name, content.read() if content else None
        # tarfile takes a cut or damaged header for the end of the archive.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it is cut short or damaged")


def sample_key(name: str) -> str:
    """A sample's files are named KEY.FIELD. A field starts with a letter, so `cat.1.jpg` and `cat.2.jpg` are apart."""
    return re.sub(r"\.[a-zA-Z][^/]*$", "", name)


def field_of(name: str) -> str:
    return name[len(sample_key(name)) + 1 :]


def find_label(sidecars: list[File], wanted: str | None) -> tuple[File | None, str | None]:
    """From `KEY.cls`, or from a field of `KEY.json`."""
    for file in sorted(sidecars, key=lambda file: file.name.endswith(".json")):
        field, place = field_of(file.name), printable(file.name)
        try:
            fields: Any = json.loads(file.read()) if field == "json" else {field: file}
            if not isinstance(fields, dict):
                continue
            for column in columns.named(fields, [columns.plain(wanted)] if wanted else columns.LABEL_NAMES):
                value = fields[column] if field == "json" else file.read().decode("utf-8-sig")
                return file, columns.label_text(value, place)
        except ValueError as error:
            raise UserError(f"cannot read a label from {place}: {cause(error)}") from None
    return None, None


def read_tars(shards: list[File], options: DatasetConfig, is_alone: bool) -> Contents:
    """A tar that was given alone is laid out like a folder. Among shards, the shard's name leads each image's."""
    names = (name for shard in shards for name, _ in members(shard, with_content=False))
    folders = Counter(folder_of(name) for name in names if SUFFIX.search(name) and not is_hidden(name))
    layout = Layout(folders, options if is_alone else options.model_copy(update={"split": None}))
    labelled = False

    def sample(prefix: str, group: Iterator[tuple[str, bytes | None]]) -> Iterator[Encoded | Skipped]:
        nonlocal labelled
        files = []
        for name, content in group:
            if content is None or is_hidden(name):
                yield Skipped(prefix + name, "not a regular file" if content is None else HIDDEN)
            elif isinstance(file := identify(name, len(content), "", partial(io.BytesIO, content)), File):
                files.append(file)
        sidecars = [file for file in files if not file.is_image]
        fields = [field_of(file.name) for file in files if file.is_image]
        if len(fields) > 1 and (sidecars or not is_alone):
            title = printable(prefix + sample_key(files[0].name))
            columns.choose_column(f"the sample {title}", fields, options.image_column, fields, columns.IMAGE_FLAG)
        sidecar, label = find_label(sidecars, options.label_column) if options.labels else (None, None)
        labelled |= sidecar is not None
        for file in files:
            name = prefix + file.name
            if file is sidecar:
                if len(sidecars) == len(files):
                    yield Skipped(name, f"labelled {label!r}, but no image is stored next to it", "missing")
            elif not file.is_image:
                yield file._replace(name=name).unused()
            elif options.image_column not in (None, field_of(name)):
                yield Skipped(name, f"not the field that {columns.IMAGE_FLAG} names")
            elif layout.split and not layout.includes(file.name):
                yield in_other_split(name, layout.split)
            else:
                yield Encoded(name, label if labelled else layout.label(file.name), file.size, file.read)

    def entries() -> Iterator[Encoded | Skipped]:
        for shard in shards:
            for _, group in groupby(members(shard, with_content=True), key=lambda member: sample_key(member[0])):
                yield from sample("" if is_alone else f"{shard.name}/", group)
        if options.labels and options.label_column and not labelled:
            raise UserError(f"{columns.LABEL_FLAG} is {options.label_column!r}, but no sample has such a field")

    return Contents(layout.count, entries(), layout.notes)
