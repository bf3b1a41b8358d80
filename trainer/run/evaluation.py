"""What `imago evaluate` scores, and against what."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.config.flags import Options
from trainer.config.precedence import new_config
from trainer.config.run import Config
from trainer.data.image_set import ImageSet
from trainer.data.pictures import save_picture
from trainer.data.selection import relabelled
from trainer.errors import UserError
from trainer.evaluation.copies import CopySearch
from trainer.evaluation.features import FEATURE_NETWORKS
from trainer.evaluation.scoring import MOST_BY_DEFAULT, default_count, in_shares, score, shuffled_rows
from trainer.ranks import Ranks
from trainer.run.run_data import RunData, prepared
from trainer.sampling.pipeline import Pipeline
from trainer.storage.saved_model import SavedModel

FRAMING = tuple(f"dataset.{name}" for name in ("channels", "fit", "resample", "background"))


@dataclass(frozen=True)
class Request:
    data: str | None
    dataset: Options
    """How to read `data`."""
    count: int | None


@dataclass(frozen=True)
class Comparison:
    description: dict[str, Any]
    draw: Callable[[], np.ndarray]
    reference: ImageSet
    originals: RunData
    """What the images might be copies of."""
    neighbours: Path | None = None


def named_data(ranks: Ranks, config: Config, request: Request) -> RunData:
    """Framed as the model's own images were."""
    located = dict.fromkeys(f"dataset.{name}" for name in ("name", "split", "revision", "image_column", "label_column"))
    if request.data is None:
        located = {}
    return RunData.chosen(ranks, config.updated(located | request.dataset | {"data": request.data, "held_out": 0}))


def comparison_of_images(ranks: Ranks, source: str, size: str | None, request: Request) -> Comparison:
    if request.data is None:
        raise UserError(f"{source} holds no model; to score its images, name the real ones with --data")
    config = new_config({"size": size or 64})
    framing = {name: value for name, value in request.dataset.items() if name in FRAMING}
    images = prepared(ranks, source, config.image_size, config.updated(framing).dataset)
    rows, real = shuffled_rows(images)[: request.count or MOST_BY_DEFAULT], named_data(ranks, config, request)
    description = {"source": source, "copies_of": "the --data images"}
    return Comparison(description, lambda: images.pixels[rows], real.images, real)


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


def comparison_of_model(
    ranks: Ranks, model: SavedModel, pipeline: Pipeline, request: Request, seed: int, sampling: Options
) -> Comparison:
    own = training_data(ranks, model, request)
    if "dataset.channels" in request.dataset:
        raise UserError("--dataset.channels is the model's own, so it cannot be chosen here")
    real = own if own and request.data is None else named_data(ranks, model.config, request)
    count = request.count or default_count(real.images)
    # Classes are drawn as often as the real images have them, or a perfect model would not score as they do.
    labels = relabelled(real.images, shuffled_rows(real.images)[:count], model.classes)
    pipeline = replace(pipeline, label_cycle=labels.tolist() if (labels >= 0).any() else ())

    def draw() -> np.ndarray:
        return in_shares(ranks, count, pipeline.batch_size, partial(pipeline.pixels, seed=seed, **sampling), "Sample")

    description = {
        "source": model.origin,
        "step": model.step,
        "seed": seed,
        "sampling": pipeline.settings(sampling).model_dump(),
        "copies_of": "the --data images" if request.data and not own else "the training images",
    }
    picture = model.run.picture(f"neighbours_{model.step:08d}") if model.run and own else None
    return Comparison(description, draw, real.images, own or real, picture)


def evaluate(
    ranks: Ranks,
    comparison: Comparison,
    features: str | None,
    weights: str | None,
    neighbours: Path | None,
    device: torch.device,
) -> dict[str, Any]:
    real = comparison.originals
    # Loaded first, so that a failed download wastes no sampling.
    network = FEATURE_NETWORKS[features](weights, real.images.pixels.shape[1:3], device) if features else None
    samples = comparison.draw()
    result = comparison.description | {"count": len(samples)}
    if network:
        result |= score(ranks, network, samples, comparison.reference)

    def copying() -> dict[str, Any]:
        search, path = CopySearch(real.distinct_train, real.held_out, device), neighbours or comparison.neighbours
        if not search.can_judge:
            return {"copy_rate": None}
        copies = search.find(samples)
        if path and (neighbours or os.access(path.parent, os.W_OK)):
            save_picture(search.picture(copies), path)
        else:
            path = None
        return {"copy_rate": copies.rate, "unseen_copy_rate": search.false_alarm_rate, "neighbours": path and str(path)}

    return result | ranks.from_main(copying)
