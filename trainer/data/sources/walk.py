"""The files of a folder or a zip, in the same order for both."""

import io
import os
import re
import stat
import zipfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from trainer.data.cache import sets_folder
from trainer.data.entries import Skipped
from trainer.data.formats import RAW_SUFFIX, SIGNATURE, SIGNATURE_BYTES, SUFFIX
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

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def unused(self) -> Skipped:
        if RAW_SUFFIX.search(self.name):
            return Skipped(self.name, "a camera RAW file; export it as JPEG or TIFF")
        if re.search(r"\.(csv|tsv|jsonl|xlsx)$|(^|/)metadata\.\w+$", self.name, re.IGNORECASE):
            return Skipped(self.name, "a table not in use (labels come from metadata.csv or .jsonl in a folder or zip)")
        if re.search(r"\.(zip|tar|tgz|tar\.\w+|parquet)$", self.name, re.IGNORECASE):
            return Skipped(self.name, "an archive or table, which is read only when given as the data itself")
        return Skipped(self.name, "not an image in a known format")


def identify(name: str, size: int, stamp: str, opener: Callable[[], IO[bytes]]) -> File | Skipped:
    """An image is a file that is named like one, or that starts like one."""
    if SUFFIX.search(name):
        return File(name, size, stamp, opener)
    try:
        with opener() as stream:
            is_image = bool(SIGNATURE.match(stream.read(SIGNATURE_BYTES))) and not RAW_SUFFIX.search(name)
    except Exception as error:  # each archive format has errors of its own
        return Skipped(name, cause(error))
    return File(name, size, stamp, opener, is_image)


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


def archive_name(stored: str) -> str:
    """Without the parts that would lead out of a folder."""
    return "/".join(part for part in stored.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def is_litter(name: str) -> bool:
    return any(map(LITTER.fullmatch, name.split("/")))


def is_hidden(name: str) -> bool:
    return "/." in f"/{name}"


def walk_zip(archive: zipfile.ZipFile) -> Iterator[File | Skipped]:
    def name_of(member: zipfile.ZipInfo) -> str:
        # macOS and Linux write UTF-8 names without the flag that says so, and zipfile then reads them as cp437.
        stored = member.orig_filename.encode("utf-8" if member.flag_bits & 0x800 else "cp437")
        return archive_name(stored.decode(errors="surrogateescape"))

    members = [(name_of(member), member) for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
    members.sort(key=lambda pair: pair[0].split("/"))
    runs = tuple(
        folder
        for folder in (name.removesuffix("config.yaml") for name, _ in members if name.endswith("/config.yaml"))
        if is_run_folder(
            {PurePosixPath(name).relative_to(folder).parts[0] for name, _ in members if name.startswith(folder)}
        )
    )
    for name, member in members:
        if is_litter(name):
            continue
        if is_hidden(name) or name.startswith(runs):
            yield Skipped(name, HIDDEN if is_hidden(name) else RUN_FOLDER)
        elif member.flag_bits & 1:
            yield Skipped(name, "protected by a password; unpack the zip first", "unreadable")
        else:
            yield identify(name, member.file_size, "", partial(archive.open, member))
