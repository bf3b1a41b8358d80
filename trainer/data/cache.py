"""Where prepared data lives, and which files there Imago wrote. No other file is ever removed.

The proof is a file's whole path: a regular file with a name that we give, under folders named by our hashes. A marker
would not do, since it says nothing about a file that the user puts beside it.
"""

import filecmp
import hashlib
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import platformdirs

from trainer.claim import CLAIM_NAME, claim_when_free
from trainer.data.image_set import CONTACT_SHEET, FILES
from trainer.errors import UserError
from trainer.files import TEMPORARY_PREFIX, expanded, flush, publish
from trainer.text import cause, format_bytes

Kind = Literal["latents", "captions", "features", "compiled"]
SETS = "image-sets"
SUFFIXES = {"latents": "bin", "captions": "bin", "features": "safetensors"}
ELSEWHERE = "Set IMAGO_CACHE to another folder"

DIGEST, KEY = "[0-9a-f]{16}", "[0-9a-f]{32}"
SET, PARTIAL = f"{DIGEST}-{DIGEST}", "partial-[a-z0-9_]{8}"
TEMPORARY = f"({TEMPORARY_PREFIX})?"
CLAIM = TEMPORARY + CLAIM_NAME
SET_FILE = f"({SET}|{PARTIAL})/{TEMPORARY}({'|'.join(map(re.escape, [*FILES, CONTACT_SHEET, 'pixels.link']))})"
# Inductor names each file by a hash, and Triton each kernel's folder.
INDUCTOR_FILE = r"([\w-]+/)*[a-z2-7]{51,52}(\.\w+)?(\.(py|cpp|h|o|so|load_ok|lock|best_config|kernel_perf|cubin))?"
TRITON_FILE = r"triton/\d+/[\w-]{43,64}/[\w.-]+\.(json|source|ttir|ttgir|llir|ptx|cubin|amdgcn|hsaco|so)"

# For each folder of the cache, the paths inside it. Release 0.1.0 kept a lock file beside each folder of sets.
OWN_PATHS = {
    SETS: rf"{DIGEST}(/{SET_FILE}|/{CLAIM}|\.lock)",
    **{f"imago-{kind}": rf"({PARTIAL}/)?{TEMPORARY}{KEY}\.{end}|{PARTIAL}/{CLAIM}" for kind, end in SUFFIXES.items()},
    "imago-compiled": rf"(node-[\w-]+/)?({INDUCTOR_FILE}|{TRITON_FILE}|cache/[0-9a-f]{{64}})",
}


def cache_root() -> Path:
    """The cache folder, created if need be. Each user of it keeps to a subfolder."""
    root = expanded(os.environ.get("IMAGO_CACHE") or platformdirs.user_cache_dir("imago")).absolute()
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


def files_in(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Every file and link at any depth. `folder` itself may be a link, but no link inside it is followed."""
    for parent, folders, names in os.walk(folder):
        for name in folders + names:
            with suppress(OSError):  # another job has just removed it
                if not stat.S_ISDIR((status := Path(parent, name).lstat()).st_mode):
                    yield Path(parent, name), status


def is_own(file: Path, status: os.stat_result, top: Path) -> bool:
    """Whether Imago wrote a file that was found in `top`, one of the cache's folders."""
    return stat.S_ISREG(status.st_mode) and bool(re.fullmatch(OWN_PATHS[top.name], file.relative_to(top).as_posix()))


def remove(file: Path, top: Path) -> None:
    """Removes the file, and the folders inside `top` that this leaves empty."""
    file.unlink(missing_ok=True)
    with suppress(OSError):
        for folder in file.relative_to(top).parents[:-1]:
            (top / folder).rmdir()


def remove_set(folder: Path) -> None:
    """Removes Imago's own files from a whole or partial set, as far as it can."""
    top = folder.parent.parent
    if not folder.is_symlink():
        with suppress(OSError):
            for file, status in files_in(folder):
                if is_own(file, status, top):
                    file.unlink(missing_ok=True)
            folder.rmdir()
