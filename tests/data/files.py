"""Small image files for the data tests."""

import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from trainer.config.dataset import DatasetConfig
from trainer.data.image_set import ImageSet
from trainer.data.prepare import prepare


def encoded(image: Image.Image, format: str = "PNG", **options) -> bytes:
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def shade(level: int, format: str = "PNG") -> bytes:
    """A flat grey picture, which its level identifies after any resizing."""
    return encoded(Image.new("RGB", (12, 12), (level,) * 3), format)


def as_bytes(content: bytes | str | int) -> bytes:
    """A number stands for a picture of that shade."""
    content = shade(content) if isinstance(content, int) else content
    return content.encode() if isinstance(content, str) else content


def zipped(files: dict[str, bytes | str | int]) -> bytes:
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, as_bytes(content))
    return stream.getvalue()


def tarred(files: dict[str, bytes | str | int], mode: str = "w") -> bytes:
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(as_bytes(content))
            archive.addfile(member, io.BytesIO(as_bytes(content)))
    return stream.getvalue()


def write(folder: Path, files: dict[str, bytes | str | int]) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def tiff(values: np.ndarray, **options) -> bytes:
    tifffile.imwrite(stream := io.BytesIO(), values, **options)
    return stream.getvalue()


def npz(*arrays: np.ndarray, **named: np.ndarray) -> bytes:
    np.savez_compressed(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


def load(source: Path | str, size: tuple[int, int] = (8, 8), **options) -> ImageSet:
    return prepare(str(source), size, DatasetConfig(**options))


def names(images: ImageSet) -> list[str]:
    return [images.name(row) for row in range(len(images))]


def labels_by_shade(images: ImageSet) -> dict[int, str | None]:
    levels = np.asarray(images.pixels[:, 4, 4, 0]).tolist()
    return {level: images.classes[at] if at >= 0 else None for level, at in zip(levels, images.labels, strict=True)}


def reasons(images: ImageSet, kind: str) -> dict[str, str]:
    return {entry.file: entry.reason for entry in images.skipped(kind)}
