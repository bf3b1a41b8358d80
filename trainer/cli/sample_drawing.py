"""`imago sample`: drawing what was asked for, and writing it as it comes."""

import argparse
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.cli.arguments import pipeline_of
from trainer.config.flags import given_flags
from trainer.config.model import SamplingConfig
from trainer.data.attributes import as_cells
from trainer.data.pictures import grid, save_picture, to_pil
from trainer.data.sheets import sheet
from trainer.data.sources.layout import SAMPLE_NAME
from trainer.errors import UserError
from trainer.evaluation.features import as_rgb
from trainer.evaluation.layouts import COLUMNS, save_trajectory, sorted_sheet
from trainer.hardware import default_device
from trainer.progress import Progress
from trainer.sampling import walk
from trainer.sampling.edit import Edit
from trainer.sampling.files import (
    METADATA,
    Columns,
    Pixels,
    at_one_size,
    sample_batch,
    sample_name,
    save_animation,
    save_sample,
    write_metadata,
)
from trainer.sampling.pipeline import Pipeline
from trainer.sampling.steering import attributes_of, check_told, prompts_of, turn_lengths
from trainer.storage.saved_model import SavedModel
from trainer.text import counted, listed

logger = logging.getLogger(__name__)
TRAJECTORY_SAMPLES, PICTURE_FRAMES, ANIMATION_FRAMES = 8, 11, 40
Outcome = tuple[int, int, Pixels | None]
"""A place among the samples, the index of its noise, and the sample, unless that was left out."""


@dataclass(frozen=True)
class Request:
    model: SavedModel
    edit: Edit
    count: int
    told: dict[str, Any]
    """The label, the prompt and the attributes."""
    sampling: dict[str, Any]

    @classmethod
    def of(cls, model: SavedModel, arguments: argparse.Namespace, usual_count: int) -> "Request":
        attributes = defaultdict(list)
        for name, value in arguments.set or ():
            attributes[name].append(value)
        check_told(model.config, arguments.prompt, attributes)
        edit = Edit.of(model.config, arguments.input, arguments.mask, arguments.strength, arguments.tile)
        count = max(len(edit.inputs) or usual_count, *turn_lengths(None, arguments.prompt, attributes))
        count = max(count, len(arguments.label or ())) if edit.inputs else count
        told = {"label": arguments.label, "prompt": arguments.prompt, "attributes": dict(attributes)}
        return cls(model, edit, arguments.count or count, told, given_flags(arguments, SamplingConfig))

    def pipeline(self, arguments: argparse.Namespace) -> Pipeline:
        pipeline = pipeline_of(self.model, arguments, default_device(arguments.device))
        self.edit.check(pipeline, self.count)
        return self.edit.suited(pipeline, self.told["label"], self.told["attributes"])

    def drawn(self, pipeline: Pipeline, indices: list[int], arguments: argparse.Namespace) -> Iterator[Pixels]:
        options = self.told | self.sampling
        return pipeline.drawn(indices, arguments.seed, edit=self.edit, batch=arguments.batch, **options)


def draw(request: Request, arguments: argparse.Namespace, out: Path | None) -> int:
    """Returns how many images there are."""
    pipeline, count, places = request.pipeline(arguments), 0, [*range(request.count)]
    if arguments.no_copies:
        from trainer.cli.sample_copies import without_near_copies

        count = save(without_near_copies(request, pipeline, arguments), request, pipeline, arguments, out)
    elif out or arguments.grid or arguments.npz:
        outcomes = zip(places, places, request.drawn(pipeline, places, arguments), strict=True)
        count = save(outcomes, request, pipeline, arguments, out)
    if path := arguments.trajectory:
        frames, options = ANIMATION_FRAMES if path.suffix.lower() == ".gif" else PICTURE_FRAMES, request.told
        moments = pipeline.trajectory(
            places[:TRAJECTORY_SAMPLES], arguments.seed, frames, **options, **request.sampling
        )
        save_trajectory(moments, path)
    return count


def draw_walk(request: Request, arguments: argparse.Namespace) -> int:
    """Returns how many frames there are."""
    pipeline, each, frames = request.pipeline(arguments), arguments.frames or walk.FRAMES, []
    stops = walk.stops_of(pipeline, arguments.count, arguments.seed, **request.told)
    drawn = walk.walked(pipeline, request.edit, stops, arguments.seed, each, arguments.batch, **request.sampling)
    with closing(Progress("Frame", each * len(stops))) as progress:
        for levels, _ in drawn:
            frames.append(to_pil(levels) if arguments.plain else sheet(levels[None], columns=1))
            progress.advance()
    save_animation(frames, arguments.interpolate)
    return len(frames)


def save(
    outcomes: Iterator[Outcome], request: Request, pipeline: Pipeline, arguments: argparse.Namespace, out: Path | None
) -> int:
    labels = pipeline.labels_of(range(request.count), arguments.label)
    indices: dict[int, int] = {}
    kept: dict[int, np.ndarray] = {}
    with ExitStack() as stack:
        progress = stack.enter_context(closing(Progress("Sample", request.count)))
        shape, classes = (request.count, *pipeline.config.image_size, 3), labels if pipeline.classes else None
        append = arguments.npz and stack.enter_context(sample_batch(arguments.npz, shape, classes))
        # Even an interrupted command leaves its files with their labels.
        stack.callback(lambda: describe(out, indices, request, pipeline, arguments) if out and indices else None)
        for place, index, sample in outcomes:
            if out and sample:
                save_sample(sample, out / sample_name(place, arguments.format), pipeline.config.dataset)
            elif out:
                (out / sample_name(place, arguments.format)).unlink(missing_ok=True)  # --overwrite was to replace it
            if not sample:
                continue
            if append:
                append(as_rgb(sample.levels[None]).permute(0, 2, 3, 1).numpy())
            if arguments.grid:
                kept[place] = sample.levels
            indices[place] = index
            progress.advance()
    if not indices:
        raise UserError("every sample was a near-copy of a training image, so there are none to write")
    if arguments.grid:
        images, shown = at_one_size([kept[place] for place in sorted(kept)]), np.array(labels)[sorted(kept)]
        columns = max(COLUMNS, round(len(images) ** 0.5))
        picture = grid(images, columns) if arguments.plain else sorted_sheet(images, shown, pipeline.classes)
        save_picture(picture, arguments.grid)
    return len(indices)


def describe(
    out: Path, by_place: Mapping[int, int], request: Request, pipeline: Pipeline, arguments: argparse.Namespace
) -> None:
    """Writes the folder's table, and says if it holds older samples too."""
    places, edit = sorted(by_place), request.edit
    indices, names = [by_place[place] for place in places], [sample_name(place, arguments.format) for place in places]
    labels = pipeline.labels_of(indices, arguments.label)
    ours: dict[str, list[Any]] = {"file_name": names}
    if max(labels) >= 0:
        ours["label"] = [pipeline.classes[label] for label in labels]
    ours |= {"seed": [arguments.seed] * len(places), "index": indices}
    for column, sources in (("input", edit.inputs), ("mask", edit.masks)):
        if sources:
            ours[column] = [sources[index % len(sources)].name for index in indices]
    write_metadata(out, ours, told_cells(request, pipeline, indices, labels, arguments.seed))
    if older := sorted({path.name for path in out.iterdir() if SAMPLE_NAME.fullmatch(path.name)} - {*names}):
        message = "%s still holds %s that the new %s does not list: %s. Remove them before you train on it."
        logger.warning(message, out, counted(len(older), "older file"), METADATA, listed(older, 3))


def told_cells(request: Request, pipeline: Pipeline, indices: list[int], labels: list[int], seed: int) -> Columns:
    """Under the names that the model's own data had for them."""
    options, cells = pipeline.config.condition, {}
    if options.columns:
        positions = attributes_of(pipeline, indices, seed, labels, request.told["attributes"])
        rows = [as_cells(options.attributes, row) for row in positions]
        cells = {name: [row[name] for row in rows] for name in options.attributes}
    if options.text and (request.told["prompt"] or options.text not in cells):
        cells[options.text] = prompts_of(indices, request.told["prompt"])
    return cells
