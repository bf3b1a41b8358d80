"""Which files in the cache Imago wrote, and their removal. Nothing else there is ever removed.

The proof is a file's whole path: a regular file with a name that we give, under folders named by our hashes. A marker
would not do, since it says nothing about a file that the user puts beside it.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainer.claim import CLAIM_NAME
from trainer.data.cache import SETS, SUFFIXES
from trainer.data.image_set import CONTACT_SHEET, FILES
from trainer.files import TEMPORARY_PREFIX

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
