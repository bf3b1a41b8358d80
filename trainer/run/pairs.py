"""The images of --condition.image: where they are read from, and which goes with each image of the data."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from trainer.config.dataset import DatasetConfig
from trainer.config.run import Config
from trainer.data.formats import SUFFIX
from trainer.data.image_set import ImageSet
from trainer.data.order import evenly_spaced
from trainer.data.orientation import SIDEWAYS, orientation_of
from trainer.data.pairing import matched, matched_patches
from trainer.data.recovery import Origin
from trainer.data.sources.locate import PYTHON_NAME
from trainer.data.sources.walk import folder_of, folders_above
from trainer.errors import UserError
from trainer.text import counted, listed, printable

logger = logging.getLogger(__name__)
SHAPES_COMPARED, SHAPE_TOLERANCE = 64, 0.05


def names_a_source(image: str) -> bool:
    """Or else a column. A local path is absolute by now, if it exists."""
    return "/" in image or bool(PYTHON_NAME.fullmatch(image))


def file_of(images: ImageSet, name: str) -> str:
    """A patch is named for its file and its corner."""
    return name.rpartition("/")[0] if images.cut_from else name


def has_rows(images: ImageSet) -> bool:
    """The images of an array or a table have only their numbers for names."""
    return bool(re.fullmatch(r"(.*/)?\d{6,}", file_of(images, images.name(0))))


def pairing_of(image: str, images: ImageSet) -> str:
    if names_a_source(image):
        return "name"
    has_files = bool(SUFFIX.search(file_of(images, images.name(0))))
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


def wanted_names(config: Config, images: ImageSet, pairs: ImageSet) -> list[str | None]:
    if config.condition.pairing != "cell":
        return [*images.names()]
    files = {file_of(pairs, name) for name in pairs.names()}

    def named_by(cell: str, name: str) -> str:
        """A cell is a path from its table's folder, and each split may have a table."""
        file = file_of(images, name)
        paths = (above + cell for above in folders_above(file))
        return next(filter(files.__contains__, paths), cell) + name.removeprefix(file)

    cells = images.column(str(config.condition.image))
    return [cell and named_by(cell, name) for cell, name in zip(cells, images.names(), strict=True)]


def rows_beside(images: ImageSet, pairs: ImageSet) -> np.ndarray:
    """The rows of `pairs` that may belong to `images`: for `photos/train`, those in `edges/train` if there are any."""

    def is_inside(each: ImageSet) -> np.ndarray:
        folder = f"/{Path(images.source).name}/"
        return np.fromiter((folder in f"/{name}" for name in each.names()), bool)

    rows = np.flatnonzero(is_inside(pairs))
    return rows if len(rows) and not is_inside(images).any() else np.arange(len(pairs))


def rows_left_over(images: ImageSet, paired: np.ndarray) -> int:
    """In those of its arrays or shards that have pairs at all."""
    used = {file_of(images, name) for name in images.names(paired.tolist())}
    stacks = {*map(folder_of, used)}
    return sum(folder_of(row) in stacks for row in {file_of(images, name) for name in images.names()} - used)


def require_same_rows(images: ImageSet, pairs: ImageSet, rows: np.ndarray, given: str) -> None:
    """Numbered rows pair by their places, so a single one too many would shift all that follow."""
    if has_rows(images) != has_rows(pairs):
        raise UserError(
            f"of {images.source} and {given}, one has files, which pair by name, and the other rows, which pair by "
            "place. Give both in the same way"
        )
    if not has_rows(images):
        return
    alone = rows_left_over(images, np.flatnonzero(rows >= 0)) + rows_left_over(pairs, rows[rows >= 0])
    if alone > images.skipped_counts["unreadable"] + pairs.skipped_counts["unreadable"]:
        raise UserError(
            f"the rows of {images.source} and {given} pair by their places, but do not line up: there are "
            f"{images.cut_from or len(images):,} and {pairs.cut_from or len(pairs):,}, with {alone:,} left over"
        )


def aspect_of(images: ImageSet, row: int) -> float:
    """Width over height, once upright. NaN unless it is a common picture in a local folder, whose header says so."""
    try:
        with Image.open(Path(images.source, images.name(row)), formats=("JPEG", "PNG", "WEBP", "BMP")) as picture:
            aspect = picture.width / picture.height
            return 1 / aspect if orientation_of(picture) in SIDEWAYS else aspect
    except (OSError, ValueError, Image.DecompressionBombError):
        return np.nan


def report_shapes(images: ImageSet, pairs: ImageSet, rows: np.ndarray) -> None:
    """Each half is cropped or padded by itself, so a stretched or turned one no longer lies over the other."""
    tried = (found := np.flatnonzero(rows >= 0))[evenly_spaced(len(found), SHAPES_COMPARED)]
    ratios = np.array([aspect_of(images, row) / aspect_of(pairs, rows[row]) for row in tried])
    if len(odd := tried[np.abs(ratios - 1) > SHAPE_TOLERANCE]):
        logger.warning(
            "In %d of the %d pairs that were looked at, the halves differ in shape (%s), so they may not line up. "
            "If one is stretched, pass --dataset.fit squash.",
            len(odd),
            len(tried),
            images.some_names(odd),
        )


def report_hidden_column(image: str, images: ImageSet) -> None:
    """A bare name has been taken for a path by now, if the current folder holds one of that name."""
    path = Path(image)
    if path.name in images.columns and path.parent == Path.cwd():
        logger.warning(
            "--condition.image is read as the folder %s, whose files pair by name. To pair by the data's column %r "
            "instead, run the command from another folder.",
            path,
            path.name,
        )


def paired_rows(config: Config, images: ImageSet, pairs: ImageSet, taken: np.ndarray | None = None) -> np.ndarray:
    """For each of `images`, its row in `pairs`, or -1. It reports those without one, and refuses if nothing pairs.

    Rows that are `taken` belong to other images, which may have the same names.
    """
    options, is_input = config.condition, are_inputs(images, pairs)
    if taken is None:
        report_hidden_column(str(options.image), images)
    wanted = [None if skip else name for name, skip in zip(wanted_names(config, images, pairs), is_input, strict=True)]
    names = [*filter(None, wanted)]
    names = [*dict.fromkeys(names)] if options.pairing == "cell" else names  # several rows may name one file

    def matches_among(rows: np.ndarray) -> np.ndarray:
        places = (matched_patches if images.cut_from else matched)(names, [*pairs.names(rows.tolist())])
        return np.append(rows, -1)[places]

    beside = rows_beside(images, pairs) if options.pairing == "name" else np.arange(len(pairs))
    matches = matches_among(free := np.setdiff1d(beside, [] if taken is None else taken))
    if taken is not None and (matches_among(np.intersect1d(beside, taken)) >= 0).sum() > 2 * (matches >= 0).sum():
        matches[:] = -1  # their names are those of training images, so a spare file is not theirs either
    row_of = dict(zip(names, matches.tolist(), strict=True))
    rows = np.array([row_of.get(name or "", -1) for name in wanted], np.int64)
    found, given = rows >= 0, f"--condition.image {printable(str(options.image))}"
    if not found.any():
        sizes = ", and for patches of the same size" if images.cut_from else ""
        remedy = "" if taken is None else ". --held-out N keeps some of the training pairs out instead"
        raise UserError(
            f"no image of {images.source} has one in {given} of the same name{sizes}: it asks for "
            f"{listed(names, 2) or 'none'}, and there are {listed([*pairs.names(free[:2].tolist())]) or 'none'}{remedy}"
        )
    if options.pairing == "name":
        require_same_rows(images, pairs, rows, given)
    if (images.ids[found] == pairs.ids[rows[found]]).all():
        columns = f"; its columns are {listed(images.columns)}" if images.columns else ""
        problem = (
            "holds the data's own images" if options.pairing == "name" else "is no folder, and no column of images"
        )
        raise UserError(f"{given} {problem}{columns}")
    if config.dataset.fit in ("crop", "pad"):
        report_shapes(images, pairs, rows)
    if options.pairing == "cell":
        is_input = np.isin(images.ids, pairs.ids[rows[found]])
    if len(alone := np.flatnonzero(~found & ~is_input)):
        message = "Left out, for lack of a pair in %s: %s (%s)."
        logger.warning(message, given, counted(len(alone), images.noun), images.some_names(alone))
    return rows


def report_spare(config: Config, pairs: ImageSet, used: np.ndarray) -> None:
    if config.condition.pairing == "name" and len(spare := np.setdiff1d(np.arange(len(pairs)), used)):
        message = "Not used, for lack of a pair in the data: %s of --condition.image %s (%s)."
        source = printable(str(config.condition.image))
        logger.warning(message, counted(len(spare), pairs.noun), source, pairs.some_names(spare))
