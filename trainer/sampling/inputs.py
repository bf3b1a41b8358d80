"""The images that a user gives a model: which they are, and which mask goes with each."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL.Image import Image
from torch import Tensor

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Skipped
from trainer.data.formats import foreign_format
from trainer.data.pairing import matched
from trainer.data.sources.own_output import without_own_output
from trainer.data.sources.survey import Survey
from trainer.data.sources.walk import Tree, walk_folder
from trainer.errors import UserError
from trainer.files import expanded
from trainer.text import listed

logger = logging.getLogger(__name__)
Given = str | os.PathLike[str] | Image | np.ndarray | Tensor | Sequence["Given"]


class Input(NamedTuple):
    name: str
    """A file's, from the folder that was given. Empty for an image that is held in Python."""
    content: Path | Image | np.ndarray | Tensor
    title: str
    """For messages."""
    is_in_folder: bool = False


def inputs_in(given: Given, noun: str) -> list[Input]:
    if isinstance(given, str | os.PathLike):
        path = expanded(given)
        if not (os.fspath(given) and path.exists()):
            raise UserError(f"the {noun} {os.fspath(given) or repr('')} does not exist")
        if path.is_dir():
            return files_in(path, noun)
        if advice := foreign_format(path.name):
            raise UserError(f"the {noun} {path} is {advice}")
        return [Input(path.name, path, f"the {noun} {path}")]
    if isinstance(given, Image) or (isinstance(given, np.ndarray | Tensor) and given.ndim != 4):
        return [Input("", given, f"the {noun}")]
    if not isinstance(given, list | tuple | np.ndarray | Tensor):
        raise UserError(f"the {noun} is of type {type(given).__name__}. Give a path, a PIL image, an array or a list")
    if not len(given):
        raise UserError(f"the list of {noun}s is empty")
    found = [each for part in given for each in inputs_in(part, noun)]
    return [each if each.name else each._replace(title=f"{noun} {place}") for place, each in enumerate(found)]


def files_in(folder: Path, noun: str) -> list[Input]:
    """By name. As in training, folders of Imago's own samples count only if they are all there is."""
    files, options = [*walk_folder(folder)], DatasetConfig()
    tree = without_own_output(Tree(lambda: files), Survey(Tree(lambda: files), options), options)
    if tree.notes:
        logger.info("Imago's own samples in %s are not taken as %ss.", folder, noun)
    for file in files:
        if isinstance(file, Skipped) and file.kind == "unreadable":
            raise UserError(f"the {noun} {folder / file.file} cannot be read: {file.reason}")
    names = sorted(file.name for file in tree.files() if file.is_image or file.name.lower().endswith(".npy"))
    if not names:
        raise UserError(f"the {noun} folder {folder} holds no images")
    return [Input(name, folder / name, f"the {noun} {folder / name}", is_in_folder=True) for name in names]


def without(found: list[Input], others: list[Input]) -> list[Input]:
    """Masks are often kept in the folder of their images."""
    paths = {other.content.resolve() for other in others if isinstance(other.content, Path)}
    rest = [each for each in found if not (each.is_in_folder and Path(str(each.content)).resolve() in paths)]
    if not rest:
        raise UserError("--input and --mask name the same files; keep the masks in a folder of their own")
    return rest


def masks_for(inputs: list[Input], masks: list[Input]) -> list[Input]:
    """One for all, a folder's by their names, or a list's in order."""
    if masks[0].is_in_folder and all(each.name for each in inputs):
        places = matched([each.name for each in inputs], [mask.name for mask in masks])
        if alone := [each.name for each, place in zip(inputs, places, strict=True) if place < 0]:
            known = listed([mask.name for mask in masks], 3)
            raise UserError(f"no mask has the name of {listed(alone, 3)}; the masks are {known}")
        return [masks[place] for place in places]
    if len(masks) not in (1, len(inputs)):
        raise UserError(f"there are {len(masks):,} masks; give one, or as many as the inputs, {len(inputs):,}")
    return masks * (len(inputs) // len(masks))
