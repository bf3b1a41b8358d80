"""The images of --condition.image: where they are read from, and which goes with each image of the data."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainer.config.dataset import DatasetConfig
from trainer.config.run import Config
from trainer.data.formats import SUFFIX
from trainer.data.image_set import ImageSet
from trainer.data.pairing import matched, matched_patches
from trainer.data.recovery import Origin
from trainer.data.sources.locate import PYTHON_NAME
from trainer.errors import UserError
from trainer.text import counted, listed, printable

logger = logging.getLogger(__name__)


def names_a_source(image: str) -> bool:
    """Or else a column. A local path is absolute by now, if it exists."""
    return "/" in image or bool(PYTHON_NAME.fullmatch(image))


def pairing_of(image: str, images: ImageSet) -> str:
    if names_a_source(image):
        return "name"
    has_files = bool(SUFFIX.search(images.name(0).rpartition("/")[0] if images.cut_from else images.name(0)))
    return "cell" if has_files and image in images.columns else "column"


def pair_origin(config: Config, data: Origin) -> Origin:
    """Of the images that go with those of `data`. They are framed alike, but have channels and values of their own."""
    options = config.condition
    own = {"channels": options.channels, "range": options.range, "dtype": options.dtype, "labels": False}
    if config.model.autoencoder:
        own |= {"channels": 3, "dtype": "uint8"}
    if options.pairing == "column":
        own |= {"image_column": options.image, "label_column": None}
        return replace(data, options=data.options.model_copy(update=own))
    shared = {"fit", "resample", "background", *(("name", "revision") if options.pairing == "cell" else ())}
    reading = DatasetConfig.model_validate(data.options.model_dump(include=shared) | own | {"layout": "folders"})
    return Origin(options.image if options.pairing == "name" else data.source, data.size, reading)


def are_inputs(images: ImageSet, pairs: ImageSet) -> np.ndarray:
    """Which of the data's images lie in the source of the pairs, as `photos/edges/` does in `photos/`."""
    inner, outer = Path(pairs.source), Path(images.source)
    if inner == outer or not inner.is_relative_to(outer):
        return np.zeros(len(images), bool)
    prefix = f"{inner.relative_to(outer).as_posix()}/"
    return np.fromiter((name.startswith(prefix) for name in images.names()), bool)


def wanted_names(config: Config, images: ImageSet) -> list[str | None]:
    if config.condition.pairing != "cell":
        return [*images.names()]
    cells = images.column(str(config.condition.image))
    if not images.cut_from:
        return cells
    return [cell and f"{cell}/{name.rpartition('/')[2]}" for cell, name in zip(cells, images.names(), strict=True)]


def paired_rows(config: Config, images: ImageSet, pairs: ImageSet, taken: np.ndarray | None = None) -> np.ndarray:
    """For each of `images`, its row in `pairs`, or -1. It reports what is left over, and refuses if nothing pairs.

    Rows that are `taken` belong to other images, which may have the same names.
    """
    options, is_input = config.condition, are_inputs(images, pairs)
    wanted = [None if skip else name for name, skip in zip(wanted_names(config, images), is_input, strict=True)]
    free, names = np.setdiff1d(np.arange(len(pairs)), [] if taken is None else taken), [*filter(None, wanted)]
    names = [*dict.fromkeys(names)] if options.pairing == "cell" else names  # several rows may name one file
    places = (matched_patches if images.cut_from else matched)(names, [*pairs.names(free.tolist())])
    row_of = dict(zip(names, np.append(free, -1)[places].tolist(), strict=True))
    rows = np.array([row_of.get(name or "", -1) for name in wanted], np.int64)
    found, given = rows >= 0, f"--condition.image {printable(str(options.image))}"
    if not found.any():
        sizes = ", and for patches of the same size" if images.cut_from else ""
        remedy = "" if taken is None else ". --held-out N keeps some of the training pairs out instead"
        raise UserError(
            f"no image of {images.source} has one in {given} of the same name{sizes}: it asks for "
            f"{listed(names, 2) or 'none'}, and there are {listed([*pairs.names(free[:2].tolist())]) or 'none'}{remedy}"
        )
    if (images.ids[found] == pairs.ids[rows[found]]).all():
        columns = f"; its columns are {listed(images.columns)}" if images.columns else ""
        problem = (
            "holds the data's own images" if options.pairing == "name" else "is no folder, and no column of images"
        )
        raise UserError(f"{given} {problem}{columns}")
    if options.pairing == "cell":
        is_input = np.isin(images.ids, pairs.ids[rows[found]])
    if len(alone := np.flatnonzero(~found & ~is_input)):
        message = "Left out, for lack of a pair in %s: %s (%s)."
        logger.warning(message, given, counted(len(alone), images.noun), images.some_names(alone))
    if options.pairing == "name" and taken is None and len(spare := np.setdiff1d(free, rows)):
        message = "Not used, for lack of a pair in the data: %s of %s (%s)."
        logger.warning(message, counted(len(spare), pairs.noun), given, pairs.some_names(spare))
    return rows
