"""Files that go with one image: `KEY.txt` is its caption, and WebDataset's `KEY.cls` and `KEY.json` hold its label."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Skipped
from trainer.data.sources import columns
from trainer.data.sources.walk import File
from trainer.errors import UserError
from trainer.text import cause, printable

SIDECAR = re.compile(r"\.(txt|caption|json|cls|class|label|category)$", re.IGNORECASE)
# A field starts with a letter, so `cat.1.jpg` and `cat.2.jpg` are apart.
FIELD = re.compile(r"\.[a-zA-Z][^/]*$")
CAPTION = "caption"


def sample_key(file: File | Skipped) -> str:
    return FIELD.sub("", file[0])


def field_of(file: File) -> str:
    return file.name[len(sample_key(file)) + 1 :]


def samples(files: Iterable[File | Skipped]) -> Iterator[list[File | Skipped]]:
    """The files named KEY.FIELD, for each key."""
    return (list(group) for _, group in groupby(files, sample_key))


def is_sidecar(name: str, label_column: str | None) -> bool:
    return bool(SIDECAR.search(name) or (label_column and name.endswith(f".{label_column}")))


def sidecars_by_image(sample: list[File | Skipped], label_column: str | None) -> dict[str, list[File]]:
    files = [file for file in sample if isinstance(file, File)]
    images = [file.name for file in files if file.is_image]
    by_stem: dict[str, list[File]] = {}
    for file in files:
        if not file.is_image and is_sidecar(file.name, label_column):
            by_stem.setdefault(file.name.rpartition(".")[0], []).append(file)
    # `a.png` takes `a.txt` or `a.png.txt`, and WebDataset's `a.left.png` takes `a.txt` too.
    stems = {name: dict.fromkeys([FIELD.sub("", name), name.rpartition(".")[0], name]) for name in images}
    return {name: [file for stem in stems[name] for file in by_stem.get(stem, ())] for name in images}


class Described(NamedTuple):
    label: str | None
    cells: dict[str, str]
    unreadable: list[Skipped]


def describe(sidecars: list[File], options: DatasetConfig) -> Described:
    fields: dict[str, Any] = {}
    unreadable = []
    for file in sorted(sidecars, key=lambda file: file.name.endswith(".json")):
        suffix = file.name.rpartition(".")[2].lower()
        try:
            text = file.read().decode("utf-8-sig")
            found = json.loads(text) if suffix == "json" else {CAPTION if suffix == "txt" else suffix: text}
        except UserError:
            raise
        except Exception as error:  # each archive format has errors of its own
            unreadable.append(Skipped(file.name, f"not readable as UTF-8 text or JSON: {cause(error)}"))
            continue
        if isinstance(found, dict):
            fields |= {name: value for name, value in found.items() if name not in fields}
    label = None
    if options.labels and (wanted := options.label_column):
        names = columns.named(fields, [columns.plain(CAPTION if wanted == "txt" else wanted)])
        label = columns.label_text(fields[names[0]], printable(sidecars[0].name)) if names else None
    elif options.labels and options.layout == "auto":
        # A list of labels is that of a detector's boxes, and no class.
        names = [
            name for name in columns.named(fields, columns.LABEL_NAMES) if not isinstance(fields[name], list | dict)
        ]
        own_files = [name for name in names if any(file.name.lower().endswith(f".{name}") for file in sidecars)]
        place = printable(sidecars[-1].name) if sidecars else ""
        if name := columns.choose_column(place, fields, None, own_files or names, columns.LABEL_FLAG):
            label = columns.label_text(fields[name], place)
    return Described(label, columns.kept_cells(fields), unreadable)
