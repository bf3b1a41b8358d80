"""The files that samples are written to."""

import csv
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.files import replacing
from trainer.text import spreadsheet_text

METADATA = "metadata.csv"


class Drawn(NamedTuple):
    places: np.ndarray
    """Among the samples that were asked for."""
    indices: np.ndarray
    """Of their noise."""
    pixels: np.ndarray
    left_out: np.ndarray = np.empty(0, np.int64)
    """The places whose sample was a copy."""


def sample_name(place: int, suffix: str) -> str:
    return f"{place:05d}.{suffix}"


def write_metadata(
    folder: Path, indices: Mapping[int, int], labels: Sequence[str] | None, seed: int, suffix: str
) -> None:
    """A row for each place in `indices`, as --data and Hugging Face's `imagefolder` read it."""
    with replacing(folder / METADATA) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["file_name", *(["label"] if labels else []), "seed", "index"])
        for place in sorted(indices):
            label = [spreadsheet_text(labels[place])] if labels else []
            table.writerow([sample_name(place, suffix), *label, seed, indices[place]])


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
