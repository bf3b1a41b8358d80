"""Where prepared data lives."""

import filecmp
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import platformdirs

from trainer.claim import claim_when_free
from trainer.errors import UserError
from trainer.files import flush, publish
from trainer.text import cause, format_bytes

Kind = Literal["latents", "features", "compiled"]
SETS = "image-sets"
SUFFIXES = {"latents": "bin", "features": "safetensors"}
ELSEWHERE = "Set IMAGO_CACHE to another folder"


def cache_root() -> Path:
    """The cache folder, created if need be. Each user of it keeps to a subfolder."""
    root = Path(os.environ.get("IMAGO_CACHE") or platformdirs.user_cache_dir("imago")).expanduser().absolute()
    return private_folder(root)


def sets_folder() -> Path:
    """Private in its own right, since IMAGO_CACHE may name a folder that exists and that others can read."""
    return private_folder(cache_root() / SETS)


def cache_folder(kind: Kind) -> Path:
    """Prefixed, since IMAGO_CACHE may name a folder in which the user has a `features` of their own."""
    return private_folder(cache_root() / f"imago-{kind}")


def cache_file(kind: Kind, *identity: bytes) -> Path:
    """The place of the file whose content `identity` determines. Write it through `caching`."""
    return cache_folder(kind) / f"{hashlib.sha256(b''.join(identity)).hexdigest()[:32]}.{SUFFIXES[kind]}"


def private_folder(folder: Path) -> Path:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create the cache folder {folder}: {cause(error)}. {ELSEWHERE}.") from None
    return folder


def require_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"the prepared images need {format_bytes(needed)} of space, and {cache_root()} has {format_bytes(free)} "
            f"free. {ELSEWHERE}, or run `imago cache --clear`."
        )


def share_if_equal(new: Path, old: Path) -> None:
    """A new label or a stray file makes a new set. A hard link, where there are such, saves a second copy of pixels."""
    with suppress(OSError):
        if filecmp.cmp(new, old, shallow=False):
            link = new.with_suffix(".link")
            link.hardlink_to(old)
            link.replace(new)


def partial_folder(parent: Path) -> Path:
    """A new name for a folder of unfinished files."""
    return parent / f"partial-{uuid.uuid4().hex[:8]}"


@contextmanager
def caching(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then becomes `path`. If another job was quicker, its file stays instead."""
    # The claim tells `imago cache --clear` that the file is still being written.
    with claim_when_free(partial_folder(path.parent)) as claim:
        partial = claim.folder / path.name
        try:
            yield partial
            flush(partial)
            publish(partial, path)
        finally:
            partial.unlink(missing_ok=True)
