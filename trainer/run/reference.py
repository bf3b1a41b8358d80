"""The real images that samples are scored against, and those that they might be copies of."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Literal

import numpy as np
import torch

from trainer.config.flags import Options
from trainer.config.precedence import given_options
from trainer.config.run import Config
from trainer.data.classes import labels_by_name, relabelled
from trainer.data.image_set import ImageSet
from trainer.data.order import Purpose, generator
from trainer.errors import UserError
from trainer.evaluation.copies import CopySearch
from trainer.ranks import Ranks
from trainer.run.run_data import RunData
from trainer.sampling.pipeline import class_indices
from trainer.storage.saved_model import SavedModel
from trainer.text import counted, listed

logger = logging.getLogger(__name__)
LOCATING = ("name", "split", "revision", "folder", "table", "image_column", "label_column")


@dataclass(frozen=True)
class Request:
    data: str | None
    dataset: Options
    """How to read `data`."""
    count: int | None = None
    reference: int | Literal["all"] | None = None
    """How many real images to score against; by default as many as there are samples."""
    classes: Sequence[str] = ()
    """Only these."""
    is_every_class: bool = False
    """The real images do not say their classes, but are a mixture like the training set."""
    per_class: int | None = None
    is_scored: bool = True
    """Or else only copies are counted."""
    pairs: str | None = None
    """The inputs that go with `data`, for a paired model."""


@dataclass(frozen=True)
class Reference:
    images: ImageSet
    rows: np.ndarray
    """In a random order, so that the first few are a fair sample."""
    labels: np.ndarray
    classes: tuple[str, ...]
    """Those of what is scored, which the labels index."""
    title: str

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, is_kept: np.ndarray) -> "Reference":
        return replace(self, rows=self.rows[is_kept], labels=self.labels[is_kept])


def shuffled(count: int) -> np.ndarray:
    return generator(0, Purpose.EVALUATION).permutation(count)


def named_data(ranks: Ranks, config: Config, request: Request) -> RunData:
    """Framed as the model's own images were."""
    options: Options = dict.fromkeys(f"dataset.{name}" for name in LOCATING) if request.data is not None else {}
    if config.dataset.channels:  # a model's, which its data has settled
        options["dataset.dtype"] = config.dataset.as_trained().dtype
    if request.pairs:
        if not config.condition.image:
            raise UserError("--condition.image is for a model that was trained on pairs")
        options |= given_options({"condition.image": request.pairs}, None)
    elif config.condition.pairing == "column":
        options.pop("dataset.image_column", None)  # the other column keeps its name too
    elif config.condition.pairing == "name":
        raise UserError("this model works on pairs, so name the inputs that go with --data as --condition.image")
    named = config.updated(options | request.dataset | {"data": request.data, "held_out": 0})
    return RunData.chosen(ranks, named, requires_columns=False)


def training_data(ranks: Ranks, model: SavedModel, request: Request) -> RunData | None:
    """None if the run's images are out of reach and --data can stand in for them."""
    if model.run:
        try:
            # Ranks share out the rows of the whole set, so theirs must be alike.
            return RunData.recalled(ranks, model.config, model.run.images_file, model.pins, same_set=True)
        except UserError as error:
            if request.data is None:
                raise UserError(f"{error}. If the images have moved, name them with --data") from None
    elif request.data is None and (model.config.data or not model.step):
        raise UserError(f"{model.origin} does not say where its images are; name them with --data")
    return None


def copy_search(data: RunData, classes: Sequence[str], device: torch.device) -> CopySearch:
    training, held_out = (
        replace(each, labels=relabelled(each.labels, data.selection.classes, classes))
        for each in (data.distinct_train, data.held_out)
    )
    return CopySearch(training, held_out, device)


def folder_labels(images: ImageSet, rows: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """One class's folder holds no classes, but its name says which it is."""
    parents = (PurePosixPath(images.source.removesuffix(".zip"), images.name(row)).parent.name for row in rows.tolist())
    return labels_by_name(parents, classes)


def reference_of(data: RunData, classes: tuple[str, ...], request: Request, is_own: bool) -> Reference:
    """All of the data, with the labels that `classes` give it."""
    images, selection = data.images, data.selection
    parts = [selection.train, selection.held_out] if data.held_images is images else [selection.train]
    rows, first = np.unique(np.concatenate([part.rows for part in parts]), return_index=True)
    labels = relabelled(np.concatenate([part.labels for part in parts])[first], selection.classes, classes)
    if classes and not selection.classes:
        labels = folder_labels(images, rows, classes)
    order = shuffled(len(rows))
    title = "the run's own images" if is_own else PurePosixPath(images.source).name
    reference = Reference(images, rows[order], labels[order], classes, title)
    if request.reference == "all":
        return reference
    # An image's own duplicates would be its nearest neighbours, which ruins precision and recall.
    return reference.where(np.sort(np.unique(images.looks[reference.rows], return_index=True)[1]))


def narrowed(reference: Reference, request: Request) -> Reference:
    """To the classes that were asked for. Images that name no class are taken to be of those."""
    if not request.classes:
        return reference
    wanted = class_indices(request.classes, reference.classes)
    if not reference.images.classes and (reference.labels < 0).all():
        return replace(reference, labels=np.full(len(reference), wanted[0] if len(wanted) == 1 else -1))
    kept = reference.where(np.isin(reference.labels, wanted))
    if request.is_scored and not len(kept):
        raise UserError(f"there are no real images of {listed(request.classes)} in {reference.title}")
    return kept


def for_model(reference: Reference, request: Request) -> Reference:
    """Without the images of classes that the model does not draw, which would count against it."""
    if not reference.classes or request.classes or request.is_every_class:
        return narrowed(reference, request)
    if (reference.labels < 0).all():
        if not request.is_scored:
            return reference
        raise UserError(
            f"the images in {reference.title} have none of the model's classes ({listed(reference.classes, 5)}). If "
            "they are of one class, name it with --class; if they are a mixture of all, pass --all-classes"
        )
    is_foreign = (reference.labels < 0) & (reference.images.labels[reference.rows] >= 0)
    if is_foreign.any():
        logger.warning("%s of classes that the model lacks are left out.", counted(is_foreign.sum(), "real image"))
    return reference.where(~is_foreign)
