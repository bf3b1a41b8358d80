"""Pixels that need no second decoding: those of a killed preparation, and of the set before its files changed."""

import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from trainer.data.entries import Decoded, look_of
from trainer.data.image_set import PIXELS, RECORD, RECORDS


class Reusable:
    def __init__(self, folders: Iterable[Path], shape: tuple[int, int, int]) -> None:
        self.shape = shape
        self.indexes: list[tuple[Path, np.ndarray, np.ndarray, np.ndarray]] = []
        for folder in folders:
            with suppress(OSError):
                records = np.fromfile(folder / RECORDS, RECORD)
                rows = np.argsort(records["id"])
                self.indexes.append((folder / PIXELS, records, rows, records["id"][rows]))

    def find(self, image_id: int) -> Decoded | None:
        size = math.prod(self.shape)
        for file, records, rows, ids in self.indexes:
            place = ids.searchsorted(np.uint64(image_id))
            if place < len(ids) and ids[place] == image_id:
                _, look, _, remarks = records[rows[place]].item()
                with suppress(OSError), file.open("rb", buffering=0) as stream:
                    stream.seek(int(rows[place]) * size)
                    pixels = stream.read(size)
                    # A kill or a power cut can leave a record whose pixels never reached the disk.
                    if len(pixels) == size and look_of(np.frombuffer(pixels, np.uint8).reshape(self.shape)) == look:
                        return Decoded(look, remarks, pixels)
        return None
