"""`imago cache`: list or remove what Imago keeps in its cache."""

import argparse
import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainer.claim import is_in_use
from trainer.data.cache import OWN_PATHS, SETS, cache_root, files_in, is_own, remove
from trainer.data.image_set import ImageSet
from trainer.errors import UserError
from trainer.text import cause, counted, format_bytes, printable

logger = logging.getLogger(__name__)
Files = dict[Path, os.stat_result]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="Remove what Imago wrote. It is made again on use.")


def run(arguments: argparse.Namespace) -> None:
    root = cache_root()
    own: Files = {}
    foreign: Files = {}
    for top in (root / name for name in OWN_PATHS):
        for file, status in files_in(top):
            (own if is_own(file, status, top) else foreign)[file] = status

    # Claims are read after the files are listed, so a job that begins later has no file on the list.
    busy = folders_in_use(own) if arguments.clear else set()
    kept = {file: own.pop(file) for file in list(own) if not busy.isdisjoint(file.parents)}
    for folder, files in grouped(own, root).items():
        show(files, describe(folder, root))
    if kept:
        show(kept, "kept, as a job is preparing data there")
    if foreign:
        show(foreign, f"left alone: {counted(len(foreign), 'file')} not known to be Imago's, such as {min(foreign)}")

    failures = []
    if arguments.clear:
        for file in list(own):
            try:
                remove(file, root / file.relative_to(root).parts[0])
            except OSError as error:
                failures.append(f"{file}: {cause(error)}")
                del own[file]
    show(own, f"{'removed from' if arguments.clear else 'in'} {root}")
    if failures:
        raise UserError(f"cannot remove {counted(len(failures), 'file')}, such as {failures[0]}")


def folders_in_use(files: Iterable[Path]) -> set[Path]:
    claimed = list({file.parent for file in files if file.name.startswith(".claim-")})
    if claimed:
        logger.info("Checking whether jobs are still writing to %s", counted(len(claimed), "folder"))
    # All at once, since a job on another machine counts as dead only after a long silence.
    with ThreadPoolExecutor(len(claimed) or 1) as threads:
        return {folder for folder, is_busy in zip(claimed, threads.map(is_in_use, claimed), strict=True) if is_busy}


def grouped(files: Files, root: Path) -> dict[Path, Files]:
    """The files of each image set, and of each other folder of the cache. The sets' claims are in no group."""
    groups: dict[Path, Files] = defaultdict(dict)
    for file in sorted(files):
        top, *rest = file.relative_to(root).parts
        if top != SETS:
            groups[root / top][file] = files[file]
        elif len(rest) == 3:
            groups[file.parent][file] = files[file]
    return groups


def describe(folder: Path, root: Path) -> str:
    if folder.parent == root:
        return folder.name
    try:
        images = ImageSet.open(folder)
    except UserError:
        return "unfinished"
    shape = "x".join(map(str, images.values.shape[1:]))
    return f"{counted(len(images), images.noun)}, {shape}, from {images.source}"


def show(files: Files, description: str) -> None:
    sizes = {(status.st_dev, status.st_ino): status.st_size for status in files.values()}  # sets can share pixels
    print(f"{format_bytes(sum(sizes.values())):>10}  {printable(description)}")
