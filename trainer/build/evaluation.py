"""What `imago evaluate` scores, and against what."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.config.flags import Options
from trainer.config.layers import new_config
from trainer.config.run import Config
from trainer.errors import UserError
from trainer.evaluation.copies import find_copies
from trainer.evaluation.features import FEATURE_NETWORKS
from trainer.evaluation.pictures import save_picture
from trainer.evaluation.scoring import MOST_BY_DEFAULT, default_count, in_shares, score, shuffled_rows
from trainer.pipeline import Pipeline
from trainer.ranks import Ranks
from trainer.storage.saved_model import SavedModel
from trainer.training.data import RunData, prepared


@dataclass(frozen=True)
class Subject:
    description: dict[str, Any]
    draw: Callable[[], np.ndarray]
    real: RunData
    neighbours: Path | None = None


def other_data(ranks: Ranks, config: Config, source: str | None) -> RunData:
    """Framed as the model's own images were, and all counted as training images."""
    located = dict.fromkeys(f"dataset.{name}" for name in ("name", "split", "revision", "image_column", "label_column"))
    return RunData.load(ranks, config.updated(located | {"data": source, "held_out": 0}), None)


def subject_of_images(ranks: Ranks, source: str, data: str | None, size: str | None, count: int | None) -> Subject:
    if data is None:
        raise UserError(f"{source} holds no model; to score its images, name the real ones with --data")
    config = new_config({"size": size or 64})
    images = prepared(ranks, source, config.image_size, config.dataset)
    rows = shuffled_rows(images)[: count or MOST_BY_DEFAULT]
    return Subject({"source": source}, lambda: images.pixels[rows], other_data(ranks, config, data))


def subject_of_model(
    ranks: Ranks,
    model: SavedModel,
    pipeline: Pipeline,
    data: str | None,
    count: int | None,
    seed: int,
    sampling: Options,
) -> Subject:
    if data is None and model.run:
        real = RunData.load(ranks, model.config, model.run.images_file)
    elif data is None and (model.config.data or not model.step):
        raise UserError(f"{model.origin} does not say where its images are; name them with --data")
    else:
        real = other_data(ranks, model.config, data)
    settings = model.config.sampling.model_validate(model.config.sampling.model_dump() | sampling).model_dump()
    count = count or default_count(real.images)

    def draw() -> np.ndarray:
        return in_shares(
            ranks, count, pipeline.batch_size, lambda chunk: pipeline.pixels(chunk, seed, **sampling), "Sample"
        )

    description = {"source": model.origin, "step": model.step, "seed": seed, "sampling": settings}
    return Subject(description, draw, real, model.run.picture(f"neighbours_{model.step:08d}") if model.run else None)


def evaluate(
    ranks: Ranks,
    subject: Subject,
    features: str | None,
    weights: str | None,
    neighbours: Path | None,
    device: torch.device,
) -> dict[str, Any]:
    real = subject.real
    # Loaded first, so that a failed download wastes no sampling.
    network = FEATURE_NETWORKS[features](weights, real.images.pixels.shape[1:3], device) if features else None
    samples = subject.draw()
    result = subject.description | {"count": len(samples)}
    if network:
        result |= score(ranks, network, samples, real.images)

    def copying() -> dict[str, Any]:
        training, path = real.distinct_train, neighbours or subject.neighbours
        if (copies := find_copies(samples, training, real.held_out)) is None:
            return {"copy_rate": None}
        if path and (neighbours or os.access(path.parent, os.W_OK)):
            save_picture(copies.picture(samples, training), path)
        else:
            path = None
        return {"copy_rate": copies.rate, "unseen_copy_rate": copies.false_alarm_rate, "neighbours": path and str(path)}

    return result | ranks.from_main(copying)
