"""Images held in Python: arrays, tensors, lists, and torch or Hugging Face data sets.

They are read one at a time: once for their hash and their range of values, and again if the cache lacks them.
"""

import os
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset
from xxhash import xxh3_64_intdigest, xxh3_128

from trainer.config.dataset import DatasetConfig
from trainer.data.colour import DEEP_MODES, to_eight_bit
from trainer.data.cutting import at_own_size
from trainer.data.decode import framed
from trainer.data.entries import Contents, Decoded, Encoded, Prepared, Source, content_id
from trainer.data.formats import SUFFIX
from trainer.data.framing import Depth, Framing
from trainer.data.headers import Header, as_npy, number_type, settled
from trainer.data.orientation import orientation_of, upright
from trainer.data.sources.arrays import Extremes, as_array, as_picture, channels_of, checked, is_image, require_several
from trainer.data.sources.columns import class_names, label_text, require_no_table
from trainer.data.sources.locate import OFFERS
from trainer.data.sources.splits import require_no_split
from trainer.errors import UserError

Row = dict[str, Any]
ROWS_TRIED_FOR_RANDOMNESS = 16


@contextmanager
def offered(data: Any) -> Iterator[str]:
    """Yields a name that depends on the content alone. Inside the block, `prepare` takes it as a source."""
    datasets = sys.modules.get("datasets")  # slow to import, and loaded already if the data is of its making
    if datasets and isinstance(data, datasets.Dataset | datasets.DatasetDict):
        held: Rows | HuggingFace = HuggingFace(data)
    else:
        require_indexed(data)
        held = Rows(data)
    kinds = {np.ndarray: "array", torch.Tensor: "tensor", list: "list"}
    kind = next((word for each, word in kinds.items() if isinstance(data, each)), "dataset")
    name = f"{kind}-{held.stamp[:8]}@python"
    offer = name, lambda framing, options: Source(held.stamp, partial(held.read, name, framing, options))
    OFFERS.append(offer)
    try:
        yield name
    finally:
        OFFERS.remove(offer)


def require_indexed(data: Any) -> None:
    if isinstance(data, DataLoader):
        raise UserError("the data is a DataLoader, but Imago makes its own batches. Pass its .dataset")
    if isinstance(data, np.ndarray | torch.Tensor):
        require_several(data)
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__") and getattr(data, "ndim", 1) > 0
    if isinstance(data, str | bytes | tuple | IterableDataset) or hasattr(data, "keys") or not is_indexed:
        raise UserError(
            f"the data is of type {type(data).__name__}. Give an array, a tensor, a list, or a Dataset with a length "
            "and an index. Collect a stream with list(...), and pair images with labels by list(zip(images, labels))"
        )


@contextmanager
def keeping_random_states(gpus: Iterable[int] = ()) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def hash_of(value: Any) -> int:
    """Equal for equal content, in any process."""
    if isinstance(value, Image.Image):
        extras = [value.getpalette(None), value.info.get("transparency"), value.info.get("icc_profile")]
        content = repr([value.mode, value.size, orientation_of(value), extras]).encode()
        return xxh3_64_intdigest(value.tobytes(), content_id(content))
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        if (array := as_array(value)).dtype.hasobject:
            return hash_of(array.tolist())
        return xxh3_64_intdigest(array.tobytes(), content_id(f"{array.dtype.str}{array.shape}".encode()))
    if isinstance(value, dict):
        is_image_cell = value.keys() <= {"bytes", "path"}  # whose path matters only without bytes
        return hash_of((is_image_cell and value.get("bytes")) or list(value.items()))
    if isinstance(value, list | tuple):
        return content_id(repr([hash_of(part) for part in value]).encode())
    if isinstance(value, str) and SUFFIX.search(value) and os.path.isfile(value):  # noqa: PTH113
        return hash_of([value.encode(errors="replace"), Path(value).read_bytes()])
    # The default text of an object holds its address.
    return content_id(value if isinstance(value, bytes) else re.sub(r" at 0x\w+", "", repr(value)).encode())


def upright_rgb(picture: Image.Image) -> np.ndarray:
    return upright(np.asarray(to_eight_bit(picture).convert("RGB")), orientation_of(picture))


class Rows:
    """Indexed data, whose items are images, (image, label) pairs, or dicts of columns."""

    def __init__(self, data: Any) -> None:
        if not len(data):
            raise UserError("the data is empty. Give at least one image")
        self.data = whole = data
        while isinstance(whole, Subset):
            whole = whole.dataset
        self.classes = class_names(getattr(whole, "classes", None))
        self.features = whole.features if isinstance(getattr(whole, "features", None), dict) else {}
        self.has_columns = False
        self.extremes: dict[tuple[str, bool], Extremes] = {}
        self.depths: dict[str, dict[Depth | None, None]] = defaultdict(dict)
        """For each column, the kinds of image in it, in the order met. None is an 8-bit PIL image."""
        self.hashes = np.empty(len(data), np.uint64)
        for index in range(len(data)):
            row = self.row(index, seed=index)
            self.hashes[index] = hash_of(row)
            for column, value in row.items():
                if is_image(value):
                    self.survey(column, value)
        self.stamp = xxh3_128(self.hashes.tobytes() + repr([self.classes, self.features]).encode()).hexdigest()

    def survey(self, column: str, image: Any) -> None:
        if isinstance(image, Image.Image) and image.mode not in DEEP_MODES:
            self.depths[column][None] = None
        elif (array := as_array(image)).size and array.dtype.kind in "buif":
            self.depths[column][depth := Depth(number_type(array.dtype), channels_of(image))] = None
            if depth.number_type != "uint8":
                is_float = array.dtype.kind == "f"
                self.extremes.setdefault((column, is_float), Extremes(is_float)).include(array)

    def headers(self, column: str, options: DatasetConfig) -> list[Header]:
        """Floats from 0 or -1 to 1 are pictures here, since that is how transforms hand pictures over."""
        depths = self.depths[column]
        if None in depths:
            return [Header(Depth("uint8", 3), True)]
        suits = all(each.suits_a_picture for (name, _), each in self.extremes.items() if name == column)
        usual = (1, 3, 4) if options.channels or len(depths) > 1 else (1, 3)
        is_picture = suits and all(depth.bands in usual for depth in depths if depth)
        return [Header(depth, is_picture, is_array=True) for depth in depths if depth]

    def row(self, index: int, seed: int) -> Row:
        if isinstance(self.data, np.ndarray | torch.Tensor) or type(self.data) is list:
            item = self.data[index]  # no transform runs, and seeding takes longer than all the rest
        else:
            with keeping_random_states():
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed the GPUs too
                item = self.data[index]
        if isinstance(item, Mapping):
            self.has_columns = True
            return dict(item)
        image, *labels = item if isinstance(item, tuple | list) and 1 <= len(item) <= 2 else [item]
        if isinstance(image, tuple):
            raise UserError(f"item {index} of the data has {len(image)} parts. Give an image, or (image, label)")
        return {"image": checked(image, f"image {index}"), "label": labels[0] if labels else None}

    def read(self, title: str, framing: Framing, options: DatasetConfig) -> Contents:
        require_no_split(options.split)
        require_no_table(options, title)
        notes: list[str] = []
        image, label, classes = "image", "label" if options.labels else None, self.classes
        table = None
        if self.has_columns:
            import datasets

            from trainer.data.sources.tables import Table

            first = self.row(0, seed=0)
            features = {name: datasets.Image() if is_image(first[name]) else self.features.get(name) for name in first}
            table = Table(title, features, options, notes)
            image, label, classes = table.image, table.label, table.class_names or classes
        elif options.image_column or options.label_column:
            raise UserError(f"{title} has no columns. Leave out --dataset.image-column and --dataset.label-column")
        framing = settled(framing, self.headers(image, options), options)
        if not framing.depth:
            notes += [note for (column, _), each in self.extremes.items() if column == image for note in each.notes()]
            if any(depth and depth.bands == 4 for depth in self.depths[image]):
                notes.append("The fourth channel is read as transparency. --dataset.range keeps it as a band")
        black = self.extremes.get((image, True), Extremes(True)).black
        tried = enumerate(self.hashes[:ROWS_TRIED_FOR_RANDOMNESS].tolist())
        if any(hash_of(self.row(index, seed=index + 1)) != known for index, known in tried):
            notes.append("The data set has random transforms. Each image is drawn once, so they add no variety")

        def entries() -> Iterator[Encoded | Prepared]:
            for index, known in enumerate(self.hashes.tolist()):
                row, place = self.row(index, seed=index), f"image {index}"
                if hash_of(row) != known:
                    raise UserError(
                        f"{place} changed between two reads under one seed, so the run could not be repeated. Leave "
                        "out transforms that have a random generator of their own, and do not alter the data meanwhile"
                    )
                picture = checked(row.get(image), place)
                name = label_text(row.get(label) if label else None, place, classes)
                cells = table.cells(row) if table else {}
                if framing.depth:
                    values = picture if isinstance(picture, np.ndarray) else upright_rgb(picture)
                else:
                    picture = as_picture(picture, black) if isinstance(picture, np.ndarray) else picture
                    if framing.fit != "patches":
                        decoded = Decoded.of(*framed(picture, framing))
                        yield Prepared(f"{index:06d}", name, hash_of(picture), decoded, cells)
                        continue
                    values = at_own_size(picture, framing)[0]
                yield Encoded.of(f"{index:06d}", name, as_npy(values), cells)

        return Contents(len(self.hashes), entries(), notes, framing)


class HuggingFace:
    """A Dataset or a DatasetDict. Every split and column is hashed, since the options choose among them later."""

    def __init__(self, data: Any) -> None:
        from trainer.data.sources.tables import ROWS_AT_ONCE, image_columns

        self.data = data
        self.rows: dict[int, Rows] = {}
        stamp = xxh3_128()
        for name, split in data.items() if isinstance(data, dict) else [("", data)]:
            stamp.update(repr([str(name), split.features]).encode())
            form = split.format["type"]
            arrays = [column for column, feature in split.features.items() if holds_arrays(feature)]
            if len(split) and (form == "custom" or (arrays and not image_columns(split.features))):
                self.rows[id(split)] = Rows(split if form in ("custom", "torch") else split.with_format("numpy"))
                stamp.update(self.rows[id(split)].stamp.encode())
            else:
                # Arrays beside encoded images are never read, and would be slow to hash.
                for batch in split.remove_columns(arrays).with_format("arrow").iter(ROWS_AT_ONCE):
                    stamp.update(str(hash_of(batch.to_pylist())).encode())
        self.stamp = stamp.hexdigest()

    def read(self, title: str, framing: Framing, options: DatasetConfig) -> Contents:
        """Encoded images are decoded as files are, unless a transform has to see them."""
        from trainer.data.sources.tables import chosen_split, read_dataset

        split, notes = chosen_split(self.data, options)
        if not len(split):
            raise UserError("the data is empty. Give at least one image")
        if id(split) not in self.rows:
            return read_dataset(self.data, title, Path(), options)
        contents = self.rows[id(split)].read(title, framing, options.model_copy(update={"split": None}))
        contents.notes[:0] = notes
        return contents


def holds_arrays(feature: Any) -> bool:
    """Array2D and its kin, or lists of lists."""
    return hasattr(feature, "shape") or hasattr(getattr(feature, "feature", None), "feature")
