"""`imago sample --no-copies`."""

import argparse
import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from trainer.errors import UserError
from trainer.evaluation.filtering import without_copies
from trainer.ranks import Ranks
from trainer.run import reference
from trainer.sampling.files import Pixels
from trainer.sampling.pipeline import Pipeline
from trainer.sampling.steering import turn_lengths
from trainer.text import counted, listed

if TYPE_CHECKING:
    from trainer.cli.sample_drawing import Outcome, Request

logger = logging.getLogger(__name__)


def without_near_copies(request: "Request", pipeline: Pipeline, arguments: argparse.Namespace) -> Iterator["Outcome"]:
    def levels(indices: list[int]) -> np.ndarray:
        return np.stack([sample.levels for sample in request.drawn(pipeline, indices, arguments)])

    # A place that is drawn again has to keep its prompt and its values too.
    turns = math.lcm(len(pipeline.label_indices(arguments.label)), *turn_lengths(**request.told))
    cycle, model = pipeline.labels_of(range(turns), arguments.label), request.model
    wanted = reference.Request(arguments.data, {})
    own = None if arguments.data else reference.training_data(Ranks(), model, wanted)
    data = own or reference.named_data(Ranks(), model.config, wanted)
    if not (search := reference.copy_search(data, model.classes, pipeline.device)).can_judge:
        raise UserError("copying cannot be judged against fewer than 3 different images, so --no-copies cannot be kept")
    copies: list[int] = []
    kept: set[int] = set()
    for batch in without_copies(levels, search, request.count, cycle, arguments.batch or pipeline.batch_size):
        copies += batch.left_out.tolist()
        kept.update(batch.places.tolist())
        yield from ((place, place, None) for place in batch.left_out.tolist())
        samples = (Pixels.of(each, pipeline.config.dataset) for each in batch.pixels)
        yield from zip(batch.places.tolist(), batch.indices.tolist(), samples, strict=True)
    labels = pipeline.labels_of(range(request.count), arguments.label)
    report_copies(
        copies, kept, request.count, [pipeline.classes[each] for each in labels] if pipeline.classes else None
    )


def report_copies(copies: list[int], kept: Collection[int], count: int, names: list[str] | None) -> None:
    """`copies` has a place once for each sample that was left out there."""

    def by_class(places: Iterable[int]) -> Counter[str]:
        return Counter(names[place] if names else "" for place in places)

    def described(places: list[int]) -> str:
        parts = [f"{count:,} of class {name!r}" for name, count in by_class(places).most_common()]
        return f" ({listed(parts, 5)})" if names and parts else ""

    logger.info("Left out as too near to a training image: %s%s.", counted(len(copies), "sample"), described(copies))
    if memorised := by_class(copies) - by_class(kept):
        whose = f" of {listed([*map(repr, memorised)], 5)}" if names else ""
        logger.warning("Most samples%s were left out, so the rest are only variations of the training images.", whose)
    if empty := [place for place in range(count) if place not in kept]:
        missing = counted(len(empty), "image")
        logger.warning("Missing, as the model gave nothing but copies there: %s%s.", missing, described(empty))
