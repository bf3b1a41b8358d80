"""Writing files so that a kill or a full disk leaves the old content or the new, never a mixture."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

TEMPORARY_PREFIX = r"\.[0-9a-f]{8}-"  # of the file that `replacing` yields


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. `Path.expanduser` would raise on a slip such as `~photos`, which names no user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def flush(path: Path) -> None:
    """Forces a file, or a folder's list of names, to disk. Some mounts cannot do the latter."""
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)  # Windows flushes only for a writer
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path`."""
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or holds no JSON object. A disk that cannot be read still raises."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def publish(file: Path, path: Path) -> None:
    """Gives a whole file the name `path`, unless that is taken: other jobs may have mapped the file that is there."""
    try:
        path.hardlink_to(file)  # unlike a rename, this fails if the name is taken
    except OSError:
        if not os.path.lexists(path):  # a file system without hard links
            file.rename(path)
    file.unlink(missing_ok=True)
