"""`imago compare`: several models, or one under several sampling options, on the same real images and seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from trainer.config.flags import Options
from trainer.config.section import format_size
from trainer.data.ranges import described
from trainer.data.sheets import sheet
from trainer.errors import UserError
from trainer.evaluation.features import FeatureNetwork
from trainer.ranks import Ranks
from trainer.run.candidates import model_candidates, real_images, with_cases
from trainer.run.evaluation import evaluate
from trainer.run.reference import Request, named_data, training_data
from trainer.sampling.pipeline import Pipeline
from trainer.storage.saved_model import SavedModel

COLUMNS = 10


@dataclass(frozen=True)
class Entry:
    name: str
    model: SavedModel
    sampling: Options


def check_comparable(entries: Sequence[Entry]) -> None:
    def shape(entry: Entry) -> str:
        config = entry.model.config
        values = f" of the range {described(config.dataset.range)}" if config.dataset.range else ""
        return f"{format_size(config.image_size)} px in {config.channels} channels{values}"

    if len({entry.model.config.condition.takes_image for entry in entries}) > 1:
        raise UserError("a model that takes an image does not compare with one that draws from nothing")
    if len({entry.model.config.condition.image_kind for entry in entries}) > 1:
        raise UserError("these models take different kinds of input, so their scores would not compare")
    if other := next((entry for entry in entries if shape(entry) != shape(entries[0])), None):
        raise UserError(
            f"{entries[0].name} draws {shape(entries[0])} and {other.name} {shape(other)}, so their scores would not "
            "compare. Sample both into folders, and give each to `imago evaluate` with one --size"
        )


def compare(
    ranks: Ranks,
    entries: Sequence[Entry],
    pipeline_of: Callable[[SavedModel], Pipeline],
    request: Request,
    network: FeatureNetwork,
    seed: int,
    device: torch.device,
) -> tuple[list[dict[str, Any]], Image] | None:
    """The results, and a picture with a row for each. All ranks call it, and the main one gets those."""
    # Its images are the real ones, and its classes are those that are drawn.
    leader = min((entry.model for entry in entries), key=lambda model: (not model.classes, not model.run))
    shared = real_images(ranks, leader, request)
    shown = request.classes or leader.classes[:COLUMNS]
    evaluations, tiles, captions = [], [], []
    for entry in entries:
        model, pipeline, real = entry.model, pipeline_of(entry.model), shared
        if model is not leader:
            is_named = request.data and model.config.condition.takes_image  # those are the inputs, then
            own = training_data(ranks, model, request) if model.run and not is_named else None
            searched = own or (
                named_data(ranks, (model if is_named else leader).config, request) if request.data else shared[0]
            )
            real = searched, bool(own), shared[2]
        pipeline = with_cases(ranks, pipeline, real[0], request)
        candidates = model_candidates(model, pipeline, real, request, seed, entry.sampling)
        if evaluation := evaluate(ranks, candidates, request, network, device):
            evaluation.keep_with_run()
            evaluations.append((evaluation.result, evaluation.kid))
            labels = [name for name in shown if name in model.classes] or None
            labels = None if model.config.condition.takes_image else labels
            tiles.append(pipeline.levels(range(COLUMNS), seed, labels, **entry.sampling))
            captions += [f"{entry.name}, step {model.step}", *[""] * (COLUMNS - 1)]
    if not ranks.is_main:
        return None
    kids = [kid for _, kid in evaluations if kid]
    best, results = min(kids, key=lambda kid: kid.value), []
    for entry, (result, _), kid in zip(entries, evaluations, kids, strict=True):
        gap = {"is_best": kid is best, "kid_above_best": (kid - best).value, "kid_above_best_error": (kid - best).error}
        results.append({"name": entry.name} | result | gap)
    return results, sheet(np.concatenate(tiles), COLUMNS, captions)
