"""What is scored: a model's samples or a folder's images, with enough of each class to judge it by itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainer.config.flags import Options
from trainer.config.precedence import new_config
from trainer.data.classes import class_sizes, in_proportion, places_in_class, relabelled
from trainer.errors import UserError
from trainer.evaluation.scoring import FEWEST_IMAGES
from trainer.ranks import Ranks
from trainer.run.describing import described
from trainer.run.origins import prepared, with_values_of
from trainer.run.reference import (
    Reference,
    Request,
    for_model,
    named_data,
    narrowed,
    reference_of,
    shuffled,
    training_data,
)
from trainer.run.run_data import RunData
from trainer.sampling.pipeline import Pipeline, class_indices
from trainer.sampling.steering import Steering
from trainer.storage.copy_tally import PROVING_SAMPLES
from trainer.storage.saved_model import SavedModel

VALUES = ("dataset.channels", "dataset.range", "dataset.dtype")
FRAMING = (*VALUES, "dataset.fit", "dataset.resample", "dataset.background")
MOST_BY_DEFAULT = 5000


@dataclass(frozen=True)
class Candidates:
    description: dict[str, Any]
    draw: Callable[[np.ndarray], np.ndarray]
    name: Callable[[int], str]
    """Both by index."""
    labels: np.ndarray
    count: int
    """So many make the overall figures. The others only fill up the classes that those hold few of."""
    classes: tuple[str, ...]
    reference: Reference
    originals: RunData
    """What they might be copies of."""
    batch: int = 1
    model: SavedModel | None = None
    pipeline: Pipeline | None = None


def class_minimum(request: Request, classes: int) -> int:
    """By default enough to clear a class of copying, unless there are many classes or few samples were asked for."""
    if request.per_class is not None:
        return request.per_class
    return min(PROVING_SAMPLES, request.count or PROVING_SAMPLES, max(1, MOST_BY_DEFAULT // max(1, classes)))


def folder_candidates(ranks: Ranks, source: str, size: str | None, request: Request) -> Candidates:
    if request.data is None:
        raise UserError(f"{source} holds no model; to score its images, name the real ones with --data")
    config = new_config({"size": size or 64})
    framing = {name: value for name, value in request.dataset.items() if name in FRAMING}
    real = named_data(ranks, config, request)
    options = with_values_of(real.images, config.updated(framing)).dataset.as_trained()
    images = prepared(ranks, source, config.image_size, options)
    if images.number_type == "uint8" != real.images.number_type:
        raise UserError(
            f"{source} holds 8-bit pictures, which are not in the units of the {real.images.number_type} images of "
            "--data. Draw the samples with --format tiff or npy"
        )
    rows, labels = shuffled(len(images)), images.labels
    classes = images.classes or (real.selection.classes if request.classes else ())
    if request.classes:
        wanted = class_indices(request.classes, classes, source if images.classes else request.data)
        if not images.classes:
            labels = np.full(len(images), wanted[0] if len(wanted) == 1 else -1)
        else:
            rows = rows[np.isin(labels[rows], wanted)]
    count = min(len(rows), request.count or MOST_BY_DEFAULT)
    is_needed = (places_in_class(labels[rows]) < class_minimum(request, len(classes))) & (labels[rows] >= 0)
    rows = np.concatenate([rows[:count], rows[count:][is_needed[count:]]])
    return Candidates(
        {"source": source, "copies_of": "the --data images"},
        lambda indices: np.asarray(images.pixels[rows[indices]]),
        lambda index: images.name(rows[index]),
        labels[rows],
        count,
        classes,
        narrowed(reference_of(real, classes, request, is_own=False), request),
        real,
    )


def real_images(ranks: Ranks, model: SavedModel, request: Request) -> tuple[RunData, bool, Reference]:
    """What a model might copy, whether those are its training images, and what it is scored against."""
    own = training_data(ranks, model, request)
    if fixed := [name for name in VALUES if name in request.dataset]:
        raise UserError(f"--{fixed[0]} is the model's own, so it cannot be chosen here")
    real = own if own and request.data is None else named_data(ranks, model.config, request)
    reference = for_model(reference_of(real, model.classes, request, is_own=request.data is None), request)
    if model.config.condition.takes_image:
        if request.data is None:  # samples lie near their own truths, which would flatter them
            reference = reference.where(np.isin(reference.rows, real.selection.train.rows))
        return real, request.data is None, reference
    return own or real, bool(own) or request.data is None, reference


def with_cases(ranks: Ranks, pipeline: Pipeline, data: RunData, request: Request) -> Pipeline:
    """Its samples get the conditions of real examples: inputs that it has not seen, or the captions that it has."""
    config, encoder = pipeline.config, pipeline.steering.encoder
    options, cells = config.condition, data.train_conditions.cells
    has_cells = bool(options.cell_columns) and all(any(cells.get(name, ())) for name in options.cell_columns)
    if not (options.takes_image or has_cells):
        return pipeline
    data = described(ranks, data, config, encoder) if has_cells else data
    cases = data.distinct_train if request.data or not options.takes_image else data.held_out
    cases = replace(cases, labels=relabelled(cases.labels, data.selection.classes, pipeline.classes))
    if options.takes_image:
        if not request.is_scored:
            raise UserError("this model's samples are meant to resemble real images, so their copies are not counted")
        is_wanted = np.isin(cases.labels, class_indices(request.classes, pipeline.classes)) | (not request.classes)
        order = shuffled(len(cases))
        if not len(cases := cases.subset(order[is_wanted[order]])):
            raise UserError("there are no held-out images to give this model; name some with --data")
    return replace(pipeline, steering=Steering(encoder, cases))


def labels_to_draw(model: SavedModel, reference: Reference, request: Request, count: int) -> np.ndarray:
    """Classes are drawn as often as the real images have them, or a perfect model would not score as they do."""
    if not model.classes:
        return np.full(count, -1)
    if (reference.labels >= 0).any():
        present = np.unique(reference.labels[reference.labels >= 0])
        own = np.full(len(reference.classes) + 1, -1)
        own[present] = class_indices([reference.classes[label] for label in present], model.classes, model.origin)
        return own[np.resize(reference.labels, count)]
    if request.classes:
        return np.resize(class_indices(request.classes, model.classes), count)
    sizes = [model.class_counts.get(name, 1) for name in model.classes]
    return in_proportion(np.repeat(np.arange(len(sizes)), sizes), count)[shuffled(count)]


def model_candidates(
    model: SavedModel,
    pipeline: Pipeline,
    real: tuple[RunData, bool, Reference],
    request: Request,
    seed: int,
    sampling: Options,
) -> Candidates:
    originals, is_training, reference = real
    # Half of the real images, which leaves the other half to show what a perfect model would score.
    count = request.count or int(np.clip(len(reference) // 2, FEWEST_IMAGES, MOST_BY_DEFAULT))
    if not (request.count or request.is_scored):
        count = max(count, PROVING_SAMPLES)
    labels = labels_to_draw(model, reference, request, count)
    wanted = np.unique(labels_to_draw(model, reference, request, max(len(reference), len(model.classes))))
    if request.classes or not request.is_scored:
        wanted = np.array(class_indices(request.classes or model.classes, model.classes), np.int64)
    wanted = wanted[wanted >= 0]
    missing = class_minimum(request, len(wanted)) - class_sizes(labels, len(model.classes))[wanted]
    labels = np.concatenate([labels, np.repeat(wanted, missing.clip(min=0))])
    if model.config.condition.takes_image and (cases := pipeline.steering.cases):
        count = request.count or int(np.clip(len(cases), FEWEST_IMAGES, MOST_BY_DEFAULT))
        labels = np.resize(cases.labels, count)
    pipeline, settings = replace(pipeline, label_cycle=labels.tolist()), pipeline.settings(sampling)
    others = "the --data images" if request.data else "the real images"
    description = {
        "source": model.origin,
        "step": model.step,
        "seed": seed,
        "sampling": settings.model_dump(exclude_none=True),
        "is_own_sampling": settings == pipeline.config.sampling,
        "copies_of": "the training images" if is_training else others,
    }
    if model.config.condition.text:
        description["has_prompts"] = bool(pipeline.steering.cases and pipeline.steering.cases.captions)

    def draw(indices: np.ndarray) -> np.ndarray:
        return pipeline.levels(indices.tolist(), seed, **sampling)

    return Candidates(
        description, draw, str, labels, count, model.classes, reference, originals, pipeline.batch_size, model, pipeline
    )
