"""NumPy's .npy and .npz files, each of which holds one image or a stack of them. A stack is read an image at a time."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy as np

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Encoded, Skipped, reading
from trainer.data.headers import FEW_CHANNELS, ArrayHeader, array_header, as_npy, channel_axis
from trainer.data.sources import columns
from trainer.data.sources.archives import seekable
from trainer.data.sources.splits import SPLITS, find_split, require_no_split, words
from trainer.data.sources.walk import File
from trainer.errors import UserError
from trainer.text import cause, listed, printable

IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "samples"}
LABEL_WORDS = {"y", "target", "targets", "classes", *columns.LABEL_NAMES}
AXES = {None: "H, W", 0: "C, H, W", 2: "H, W, C"}  # by the place of the channels
DAMAGE = OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error


@dataclass(frozen=True)
class Array:
    open: Callable[[], IO[bytes]]
    header: ArrayHeader

    @classmethod
    def of(cls, opener: Callable[[], IO[bytes]]) -> "Array":
        with opener() as stream:
            return cls(opener, array_header(stream))

    @property
    def is_column(self) -> bool:
        return math.prod(self.header.shape[1:]) == 1

    def whole(self) -> np.ndarray:
        with self.open() as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    def items(self) -> Iterator[np.ndarray]:
        (count, *shape), is_fortran, dtype = self.header
        if is_fortran:  # each image is strewn all over the file
            yield from self.whole()
            return
        with self.open() as stream:
            array_header(stream)
            for _ in range(count):
                if len(content := stream.read(size := math.prod(shape) * dtype.itemsize)) < size:
                    raise EOFError("it is cut short")
                yield np.frombuffer(content, dtype).reshape(shape)


def named_for(names: list[str], meanings: set[str], position: str) -> list[str]:
    """Such as `x_train` or `train_images`, or else numpy.savez's name for that position."""
    found = [name for name in names if (own := set(words(name)) - SPLITS.keys()) and own <= meanings]
    return found or [name for name in names if name == position]


def stem(file: File) -> str:
    return file.name.rpartition("/")[2].rpartition(".")[0]


@dataclass(frozen=True)
class Images:
    """The array of a file that holds the images, and those that describe them."""

    array: Array
    is_stack: bool
    axis: int | None
    """Of each image's channels."""
    others: Mapping[str, Array]
    label: str | None

    def __len__(self) -> int:
        return self.array.header.shape[0] if self.is_stack else 1

    def encoded(self, image: np.ndarray) -> bytes:
        return as_npy(image[..., None] if self.axis is None else np.moveaxis(image, self.axis, 2))


class ArrayFiles:
    """`beside` are the .npy files that count as columns of the one that is read, as `y.npy` does beside `x.npy`."""

    def __init__(self, options: DatasetConfig, is_alone: bool, beside: list[File]) -> None:
        self.options, self.is_alone, self.beside = options, is_alone, beside
        self.notes: dict[str, str] = {}
        """One on each topic."""

    @contextmanager
    def arrays_in(self, file: File) -> Iterator[dict[str, Array]]:
        if file.name.lower().endswith(".npy"):
            yield {stem(each): Array.of(each.open) for each in (file, *self.beside)}
            return
        with seekable(file) as stream, zipfile.ZipFile(stream) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            if self.is_alone and (split := find_split(names, self.options.split, are_shards=True)):
                names, self.notes["split"] = [name for name in names if name in split.names], split.note
            elif self.is_alone:
                require_no_split(self.options.split)
            yield {name: Array.of(partial(archive.open, f"{name}.npy")) for name in names}

    def images_in(self, arrays: dict[str, Array], title: str) -> Images | None:
        options = self.options
        fitting = [name for name, each in arrays.items() if not each.is_column and each.header.dtype.kind in "buif"]
        candidates = named_for(fitting, IMAGE_WORDS, "arr_0") or fitting
        if not (name := columns.choose_column(title, arrays, options.image_column, candidates, columns.IMAGE_FLAG)):
            return None
        shape = arrays[name].header.shape
        if not (2 <= len(shape) <= 4 and all(shape[1:])):
            raise UserError(f"{title} has the shape {shape}. Save it as (N, H, W[, C]), or one image as (H, W[, C])")
        is_stack = len(shape) == 4 or (len(shape) == 3 and self.is_grey_stack(shape, title))
        axis = self.axis_of(shape[is_stack:], title) if len(shape) - is_stack == 3 else None
        count = shape[0] if is_stack else 1
        others = {
            other: each for other, each in arrays.items() if each.is_column and math.prod(each.header.shape) == count
        }
        label = None
        if options.labels and (others or (options.label_column and len(arrays) > 1)):
            candidates = named_for(list(others), LABEL_WORDS, "arr_1")
            label = columns.choose_column(title, others, options.label_column, candidates, columns.LABEL_FLAG)
            note = f"Labels are from the array {label}" if label else columns.no_labels_note(title, others)
            self.notes.setdefault("labels", note)
        axes = f"N, {AXES[axis]}" if is_stack else AXES[axis]
        self.notes.setdefault("axes", f"{title} has the shape {shape}, which is read as ({axes})")
        if unused := [other for other in arrays if other != name and other not in others]:
            self.notes.setdefault("unused", f"Arrays not used beside {name}: {listed(unused)}")
        return Images(arrays[name], is_stack, axis, others, label)

    def is_grey_stack(self, shape: tuple[int, ...], title: str) -> bool:
        wanted = self.options.channels
        channels = shape[axis := channel_axis(shape, wanted)]
        if channels == wanted or wanted == 1:
            return channels != wanted
        if channels <= FEW_CHANNELS and not (self.is_alone and axis == 0):
            return False
        may_be_one_scene = self.options.fit == "patches" and channels <= FEW_CHANNELS
        if self.is_alone and (axis == 0 or shape[0] != shape[1]) and not may_be_one_scene:
            return True
        raise UserError(
            f"{title} has the shape {shape}. Give --dataset.channels 1 if these are {shape[0]:,} grey images, or "
            f"--dataset.channels {channels} if it is one image"
        )

    def axis_of(self, shape: tuple[int, ...], title: str) -> int:
        axis = channel_axis(shape, self.options.channels)
        if shape[axis] <= FEW_CHANNELS or shape[axis] == self.options.channels or shape[1] == shape[2 - axis]:
            return axis
        raise UserError(
            f"each image of {title} has the shape {shape}. Give --dataset.channels {shape[0]} or {shape[2]}"
        )

    def count(self, file: File) -> int:
        try:
            with self.arrays_in(file) as arrays:
                return len(self.images_in(arrays, printable(file.name)) or ())
        except DAMAGE:
            return 1

    def entries(self, file: File, label: str | None, cells: Mapping[str, str]) -> Iterator[Encoded | Skipped]:
        """A damaged stack is an error, as so many images would be lost."""
        title = printable(file.name)
        try:
            with self.arrays_in(file) as arrays:
                if (images := self.images_in(arrays, title)) is None:
                    yield Skipped(file.name, "it holds no array of real numbers in two dimensions or more")
                    return
                values = {name: each.whole().ravel() for name, each in images.others.items()}
                with reading(title, *DAMAGE) if images.is_stack else nullcontext():
                    for index, image in enumerate(images.array.items() if images.is_stack else [images.array.whole()]):
                        row = {
                            name: column[index].astype(str) if column.dtype.kind == "S" else column[index]
                            for name, column in values.items()
                        }
                        own = columns.label_text(row[images.label], title) if images.label else label
                        name = f"{file.name}/{index:06d}" if images.is_stack else file.name
                        yield Encoded.of(name, own, images.encoded(image), {**cells, **columns.kept_cells(row)})
        except DAMAGE as error:
            yield Skipped(file.name, cause(error), "unreadable")


def with_columns(files: list[File], options: DatasetConfig) -> tuple[list[File], list[File]]:
    """Of a few array files: those to read, and those that are only columns of the one to read."""
    if len({file.name.rpartition("/")[0] for file in files}) > 1 or any(file.name.endswith(".npz") for file in files):
        return files, []
    names = [stem(file) for file in files]
    labels = named_for(names, LABEL_WORDS, options.label_column or "")
    found = [name for name in names if name == options.image_column] or named_for(names, IMAGE_WORDS, "")
    found = found or [name for name in names if name not in labels]
    if len(found) != 1:
        return files, []
    return [file for file in files if stem(file) in found], [file for file in files if stem(file) not in found]
