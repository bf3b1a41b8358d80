"""The files of a folder, an archive or a Hub repository, in the same order for all."""

import io
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from trainer.data.cache import sets_folder
from trainer.data.entries import Skipped
from trainer.data.formats import (
    ARCHIVE,
    ARRAY,
    PICTURE,
    SHARD,
    SIGNATURE,
    SIGNATURE_BYTES,
    SUFFIX,
    TABLE,
    foreign_format,
)
from trainer.errors import UserError
from trainer.text import cause

LITTER = re.compile(r"\._.*|__MACOSX|@eaDir|\.DS_Store|(eh)?Thumbs\.db|desktop\.ini|.*:Zone\.Identifier", re.IGNORECASE)
HIDDEN = "hidden"
RUN_FOLDER = "the output folder of a training run"


class File(NamedTuple):
    name: str
    """Relative, with forward slashes."""
    size: int
    stamp: str
    open: Callable[[], IO[bytes]]
    is_image: bool = True
    advice: str = ""
    """For a format that its first bytes show, and that is not read."""

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def unused(self) -> Skipped:
        if advice := self.advice or foreign_format(self.name):
            return Skipped(self.name, advice)
        if ARCHIVE.search(self.name) or SHARD.search(self.name) or ARRAY.search(self.name):
            return Skipped(
                self.name, "an archive, array or table beside the images, which is read when given as the data"
            )
        if TABLE.search(self.name):
            return Skipped(self.name, "not an image; if it is a table of labels, name it with --dataset.table")
        return Skipped(self.name, "not an image in a known format")


@dataclass(frozen=True)
class Tree:
    """A source's files. It is walked several times rather than kept, so that memory does not grow with a folder."""

    walk: Callable[[], Iterable[File | Skipped]]
    notes: list[str] = field(default_factory=list)
    folder: Path | None = None
    """Where it lies, if it is a folder on this machine."""
    fetch: Callable[[Iterable[File]], None] = lambda files: None
    """Is told which files are about to be read, so that they can be downloaded together."""

    def files(self) -> Iterator[File]:
        return (file for file in self.walk() if isinstance(file, File))

    def without(self, reason: Callable[[File], str | None]) -> "Tree":
        """Skips each file for which there is a reason."""

        def walk() -> Iterator[File | Skipped]:
            for file in self.walk():
                yield Skipped(file.name, why) if isinstance(file, File) and (why := reason(file)) else file

        return replace(self, walk=walk)


def identify(name: str, size: int, stamp: str, opener: Callable[[], IO[bytes]]) -> File | Skipped:
    """An image is a file that is named like one, or that starts like one."""
    if SUFFIX.search(name):
        return File(name, size, stamp, opener, bool(PICTURE.search(name)))
    try:
        with opener() as stream:
            start = stream.read(SIGNATURE_BYTES)
    except UserError:
        raise
    except Exception as error:  # each archive format has errors of its own
        return Skipped(name, cause(error))
    is_image = bool(SIGNATURE.match(start)) and not foreign_format(name, start)
    return File(name, size, stamp, opener, is_image, foreign_format(start=start))


def folder_of(name: str) -> str:
    """With its final slash; empty at the top."""
    return name[: name.rfind("/") + 1]


def folders_above(name: str) -> list[str]:
    """From the top down, each with its final slash."""
    return ["", *(name[: match.end()] for match in re.finditer("/", name))]


def is_run_folder(children: Collection[str]) -> bool:
    return "config.yaml" in children and ("checkpoints" in children or "samples" in children)


def file_stamp(status: os.stat_result) -> str:
    """The change time notices an edit that put the modification time back, and a change of permissions."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def walk_folder(root: Path) -> Iterator[File | Skipped]:
    """Follows links. Paths are plain strings, as Path objects would triple the time that a large folder takes."""
    cache = sets_folder().stat()

    def walk(path: str, prefix: str, above: list[os.stat_result]) -> Iterator[File | Skipped]:
        children = sorted(os.listdir(path))  # noqa: PTH208
        if prefix and is_run_folder(children):
            yield Skipped(prefix, RUN_FOLDER)
            return
        for child in children:
            name, child_path = prefix + child, f"{path}/{child}"
            if LITTER.fullmatch(child):
                continue
            if child.startswith("."):
                yield Skipped(name, HIDDEN)
                continue
            try:
                status = os.stat(child_path)  # noqa: PTH116
                if stat.S_ISREG(status.st_mode):
                    yield identify(name, status.st_size, file_stamp(status), partial(io.FileIO, child_path))
                elif not stat.S_ISDIR(status.st_mode):
                    yield Skipped(name, "not a regular file")
                elif any(os.path.samestat(status, other) for other in above):
                    yield Skipped(f"{name}/", "a link to a folder that holds it")
                elif not os.path.samestat(status, cache):
                    yield from walk(child_path, f"{name}/", [*above, status])
            except OSError as error:
                yield Skipped(name, "a broken link" if Path(child_path).is_symlink() else cause(error), "unreadable")

    return walk(str(root), "", [root.stat()])


def as_in_a_folder(files: Iterable[File | Skipped]) -> list[File | Skipped]:
    """A list of members, in the order of `walk_folder` and with the same ones left out."""
    members = [file for file in files if not any(map(LITTER.fullmatch, file[0].split("/")))]
    members.sort(key=lambda file: file[0].replace("/", "\0"))
    configured = {folder_of(name) for name, *_ in members if name.endswith("/config.yaml")}
    children = defaultdict(set)
    for name, *_ in members if configured else ():
        for folder in configured.intersection(folders_above(name)):
            children[folder].add(name[len(folder) :].partition("/")[0])
    runs = tuple(folder for folder, names in children.items() if is_run_folder(names))

    def sifted(file: File | Skipped) -> File | Skipped:
        if "/." in f"/{file[0]}":
            return Skipped(file[0], HIDDEN)
        return Skipped(file[0], RUN_FOLDER) if file[0].startswith(runs) else file

    return list(map(sifted, members))
