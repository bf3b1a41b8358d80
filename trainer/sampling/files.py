"""The files that samples are written to."""

import csv
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from trainer.config.dataset import DatasetConfig
from trainer.data.pictures import save_picture
from trainer.data.ranges import in_own_units
from trainer.data.saving import save_image
from trainer.errors import UserError
from trainer.files import replacing
from trainer.text import spreadsheet_text

METADATA = "metadata.csv"
SAME_UNITS = (0, 255)  # the range whose values are its levels
ANIMATIONS: dict[str, dict[str, object]] = {".gif": {"disposal": 2}, ".webp": {"lossless": True}, ".png": {}}
FRAME_MILLISECONDS = 60
Columns = Mapping[str, Sequence[object]]


class Pixels(NamedTuple):
    """One image, (H, W, C). Levels lose what lies outside the range, so an input's own values are kept beside them."""

    levels: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, levels: np.ndarray, options: DatasetConfig) -> "Pixels":
        return cls(levels, in_own_units(levels, options.range, options.dtype))


def sample_name(place: int, suffix: str) -> str:
    return f"{place:05d}.{suffix}"


def save_sample(sample: Pixels, path: Path, options: DatasetConfig) -> None:
    image = sample.levels if path.suffix == ".png" else sample.values
    save_image(image, path, SAME_UNITS if options.range else None, options.dtype)


def write_metadata(folder: Path, ours: Columns, models: Columns) -> None:
    """As --data and Hugging Face's `imagefolder` read it. Where a name is taken twice, the model's column keeps it."""
    models = {f"model_{name}" if name == "file_name" else name: cells for name, cells in models.items()}
    columns = {**{f"sample_{name}" if name in models else name: cells for name, cells in ours.items()}, **models}
    with (
        replacing(folder / METADATA) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        rows = [columns, *zip(*columns.values(), strict=True)]
        csv.writer(file).writerows([spreadsheet_text(str(cell)) for cell in row] for row in rows)


def at_one_size(images: Sequence[np.ndarray]) -> np.ndarray:
    """(N, H, W, C), with white below and beside the smaller ones."""
    sizes = np.array([image.shape for image in images])
    margins = ([(0, lacking) for lacking in sizes.max(axis=0) - size] for size in sizes)
    return np.stack([np.pad(image, each, constant_values=255) for image, each in zip(images, margins, strict=True)])


def require_animation(path: Path) -> None:
    if path.suffix.lower() not in ANIMATIONS:
        raise UserError(f"{path} cannot hold an animation; end it in one of {', '.join(ANIMATIONS)}")


def save_animation(frames: Sequence[Image], path: Path) -> None:
    require_animation(path)
    options = ANIMATIONS[path.suffix.lower()]
    save_picture(
        frames[0], path, save_all=True, append_images=frames[1:], duration=FRAME_MILLISECONDS, loop=0, **options
    )


@contextmanager
def sample_batch(
    path: Path, shape: tuple[int, ...], labels: Sequence[int] | None
) -> Iterator[Callable[[np.ndarray], int]]:
    """guided-diffusion's .npz, written as the samples come: `arr_0` is (N, H, W, 3) bytes, and `arr_1` their labels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        with archive.open("arr_0.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
            yield lambda pixels: file.write(pixels.tobytes())
        if labels:
            with archive.open("arr_1.npy", "w") as file:
                np.save(file, np.array(labels, np.int64))
