"""Zips and tars, read in place as if they were folders."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import shutil
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import IO, Any

from trainer.data.cache import ELSEWHERE, cache_root
from trainer.data.entries import Skipped, reading
from trainer.data.formats import ARCHIVE
from trainer.data.sources.sidecars import sample_key
from trainer.data.sources.walk import File, Tree, as_in_a_folder, folder_of, identify
from trainer.errors import UserError
from trainer.text import cause, printable

COMPRESSIONS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
OTHER_ZIP_METHODS = {9: "Deflate64", 93: "Zstandard", 95: "XZ", 98: "PPMd"}
ZIP_ENCRYPTED, ZIP_UTF8 = 1, 0x800
TAR_END = bytes(tarfile.BLOCKSIZE)


class Window(io.RawIOBase):
    """A stretch of an open file. Unlike tarfile's own members, any number of them can be read by threads at once."""

    def __init__(self, whole: Any, lock: threading.Lock, start: int, size: int) -> None:
        self.whole, self.lock, self.start, self.size, self.position = whole, lock, start, size, 0

    def read(self, size: int = -1) -> bytes:
        left, parts = max(0, self.size - self.position), []
        left = left if size < 0 else min(size, left)
        with self.lock:
            self.whole.seek(self.start + self.position)
            while left and (part := self.whole.read(left)):
                parts.append(part)
                self.position, left = self.position + len(part), left - len(part)
        return b"".join(parts)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readable(self) -> bool:
        return True

    seekable = readable


def spilled(stream: IO[bytes], name: str) -> Any:
    """A copy that can be read in any order. It has no name, so it goes with its last reader, or with a kill."""
    copy = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
    try:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
    except OSError as error:
        if not error.errno:  # it is the decompressor's
            raise
        raise UserError(f"cannot unpack {printable(name)} in the cache: {cause(error)}. {ELSEWHERE}") from None
    return copy


def seekable(file: File) -> Any:
    """Each step back in a zip's member would decompress it again from its start."""
    stream = file.open()
    return spilled(stream, file.name) if isinstance(stream, zipfile.ZipExtFile) else stream


def member_name(stored: str) -> str:
    """Without the parts that would lead out of a folder. Beside slashes, a backslash is part of a name."""
    parts = stored.split("/" if "/" in stored else "\\")
    return "/".join(part for part in parts if part not in ("", ".", ".."))


def zip_members(file: File, notes: list[str]) -> Iterator[File | Skipped]:
    title = printable(file.name)
    try:
        archive = zipfile.ZipFile(seekable(file))
    except zipfile.BadZipFile as error:
        raise UserError(f"cannot read {title}, which may be cut short: {cause(error)}") from None
    for member in archive.infolist():
        name = member.orig_filename
        if name.endswith(("/", "\\")):
            continue
        if member.flag_bits & ZIP_ENCRYPTED:
            raise UserError(f"{title} is protected by a password. Unpack it first")
        if (method := member.compress_type) not in ZIP_METHODS:
            raise UserError(
                f"{title} is compressed with {OTHER_ZIP_METHODS.get(method, f'method {method}')}, which Python cannot "
                "read. Unpack it with unzip or 7-Zip, and give the folder"
            )
        if not member.flag_bits & ZIP_UTF8:
            try:
                name = name.encode("cp437").decode()  # macOS and Linux write UTF-8 without the flag that says so
            except UnicodeDecodeError:
                note = (
                    f"{title} does not state the encoding of its names, so they are read in the zip standard's code "
                    "page, 437. If they look wrong, unpack it with their own, as in `unzip -O cp932`"
                )
                if note not in notes:
                    notes.append(note)
        yield identify(member_name(name), member.file_size, "", partial(archive.open, member))


def tar_headers(archive: tarfile.TarFile, stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Of all the tars that `cat` has joined. tarfile's own `ignore_zeros` would pass over damage too."""
    while True:
        yield from iter(archive.next, None)
        # tarfile takes a cut or damaged header for the end of the archive.
        stream.seek(archive.offset)
        if (block := stream.read(tarfile.BLOCKSIZE)) != TAR_END:
            raise EOFError("it is cut short or damaged")
        while block == TAR_END:
            archive.offset += tarfile.BLOCKSIZE
            block = stream.read(tarfile.BLOCKSIZE)
        if block[257:262] != b"ustar":
            return


def tar_members(file: File) -> Iterator[File | Skipped]:
    stream = seekable(file)
    start = stream.read(8)
    stream.seek(0)
    for signature, decompress in COMPRESSIONS.items():
        if start.startswith(signature):
            stream = spilled(decompress(stream), file.name)
    regular, links, lock = {}, {}, threading.Lock()
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in tar_headers(archive, stream):
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            name = member_name(member.name)
            if member.isfile() and not member.issparse():
                opener: Any = partial(Window, stream, lock, member.offset_data, member.size)
                regular[name] = identify(name, member.size, "", opener)
                yield regular[name]
            elif member.islnk() or member.issym():
                links[name] = posixpath.normpath((folder_of(name) if member.issym() else "") + member.linkname)
            elif not member.isdir():
                yield Skipped(name, "not a regular file")
    for name, target in links.items():
        found = regular.get(member_name(target))
        yield found._replace(name=name) if isinstance(found, File) else Skipped(name, "a link to no file in the tar")


def with_distinct_names(files: list[File | Skipped]) -> Iterator[File | Skipped]:
    """From the last to the first. The last of a name keeps it, as on unpacking, and those before it are numbered.

    So where WebDataset shards were joined, and a key comes twice, each image stays with its own label.
    """
    seen: Counter[str] = Counter()
    for file in reversed(files):
        seen[file[0]] += 1
        if isinstance(file, File) and seen[file.name] > 1:
            key = sample_key(file)
            file = file._replace(name=f"{key}~{seen[file.name]}{file.name[len(key) :]}")
        yield file


def members(file: File, notes: list[str]) -> list[File | Skipped]:
    is_tar = ARCHIVE.search(file.name) and not file.name.lower().endswith(".zip")
    with reading(file.name, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
        return as_in_a_folder(with_distinct_names(list(tar_members(file) if is_tar else zip_members(file, notes))))


def unpacked(tree: Tree, archives: Collection[str]) -> Tree:
    """Each of these archives becomes a folder of its own name. Only one is kept open at a time."""
    members_of = lru_cache(maxsize=1)(lambda name: members(files[name], tree.notes))
    files = {file.name: file for file in tree.files() if file.name in archives}

    def walk() -> Iterator[File | Skipped]:
        for file in tree.walk():
            if file[0] not in files:
                yield file
                continue
            for member in members_of(file[0]):
                name = f"{file[0]}/{member[0]}"
                yield member._replace(name=name) if isinstance(member, File) else member._replace(file=name)

    return replace(tree, walk=walk, folder=None)
