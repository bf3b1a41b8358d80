"""What the user's `--data` means."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Source, reading
from trainer.data.framing import Framing
from trainer.data.sources.butterflies import butterflies
from trainer.data.sources.hub import hub_source
from trainer.data.sources.local import local_source
from trainer.errors import UserError
from trainer.text import HUB_ID, printable, without_secrets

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
