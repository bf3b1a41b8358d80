"""`imago sample`."""

import argparse
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.cli.arguments import (
    add_format_argument,
    add_model_arguments,
    natural,
    open_source,
    picture_path,
    pipeline_of,
    positive,
)
from trainer.cli.outputs import check_outputs, data_files, model_inputs
from trainer.config.flags import add_flags, given_flags, read_flags
from trainer.config.model import SamplingConfig
from trainer.errors import UserError
from trainer.storage.saved_model import SavedModel
from trainer.text import counted, listed

if TYPE_CHECKING:
    from trainer.sampling.files import Drawn
    from trainer.sampling.pipeline import Pipeline

logger = logging.getLogger(__name__)
TRAJECTORY_SAMPLES, PICTURE_FRAMES, ANIMATION_FRAMES = 8, 11, 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--count", type=positive, default=16, help="How many images. [16]")
    add("--seed", type=natural, default=0, help="Image i of a seed is the same at any count. [0]")
    add(
        "--class",
        dest="label",
        action="append",
        metavar="NAME",
        help="Only this class; may be repeated. [each in turn]",
    )
    add("--out", type=Path, metavar="DIR", help="Folder for numbered files and their metadata.csv. [samples]")
    add_format_argument(parser)
    add("--grid", type=picture_path, metavar="FILE", help="One picture of all the images, enlarged and by class.")
    add("--plain", action="store_true", help="Make that grid at the images' own size, in order and without names.")
    add("--trajectory", type=picture_path, metavar="FILE", help="The denoising; an animation if it ends in .gif.")
    add("--npz", type=Path, metavar="FILE", help="All the images as one array, for guided-diffusion's evaluator.")
    add("--no-copies", action="store_true", help="Draw again in place of each near-copy of a training image.")
    add("--data", metavar="SOURCE", help="For --no-copies, the training images; by default the run's own.")
    add("--batch", type=positive, help="Images at a time; lower it to save memory.")
    add("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="mps is Apple's GPU.")
    add("--overwrite", action="store_true", help="Replace files that exist, except inputs.")
    add_flags(parser, SamplingConfig, show_defaults=False)


def run(arguments: argparse.Namespace) -> None:
    read_flags(arguments, SamplingConfig)
    if arguments.no_copies and (arguments.npz or arguments.trajectory):
        raise UserError("--npz and --trajectory show the model as it is, so they do not go with --no-copies")
    if arguments.data and not arguments.no_copies:
        raise UserError("--data is for --no-copies")
    named = [path for path in (arguments.grid, arguments.trajectory, arguments.npz) if path]
    out = arguments.out or (None if named and arguments.format == "png" else Path("samples"))

    from trainer.hardware import memory_advice
    from trainer.sampling.files import METADATA, sample_name

    names = [*(sample_name(place, arguments.format) for place in range(arguments.count)), METADATA]
    files = [out / name for name in names] if out else []
    with memory_advice("sampling. Lower --batch."):
        model = open_source(arguments)
        inputs = chain(model_inputs(arguments.source, model), data_files(arguments.data))
        check_outputs([*files, *named], inputs, arguments.overwrite, out)
        count = draw(model, arguments, out)
    written = [f"{counted(count, 'image')} and their {METADATA} to {out}"] if out else []
    logger.info("Wrote %s", ", ".join([*written, *map(str, named)]))
    if model.config.dataset.range and arguments.format == "png":
        logger.warning("These are 8-bit previews. --format tiff or npy gives the values in the data's own units.")


def draw(model: SavedModel, arguments: argparse.Namespace, out: Path | None) -> int:
    """Returns how many images there are."""
    from trainer.evaluation.layouts import save_trajectory
    from trainer.hardware import default_device
    from trainer.run.apple_gpu import check_against_cpu

    pipeline = pipeline_of(model, arguments, device := default_device(arguments.device))
    check_against_cpu(pipeline, device)
    options, count = {"label": arguments.label, **given_flags(arguments, SamplingConfig)}, 0
    if out or arguments.grid or arguments.npz:
        count = save(batches(model, pipeline, arguments, options), pipeline, arguments, out)
    if path := arguments.trajectory:
        frames = ANIMATION_FRAMES if path.suffix.lower() == ".gif" else PICTURE_FRAMES
        indices = range(min(arguments.count, TRAJECTORY_SAMPLES))
        save_trajectory(pipeline.trajectory(indices, arguments.seed, frames, **options), path)
    return count


def batches(model: SavedModel, pipeline: "Pipeline", arguments: argparse.Namespace, options: Any) -> Iterator["Drawn"]:
    import numpy as np

    from trainer.sampling.files import Drawn

    def pixels(indices: list[int]) -> np.ndarray:
        return pipeline.levels(indices, arguments.seed, batch=arguments.batch, **options)

    size = arguments.batch or pipeline.batch_size
    if not arguments.no_copies:
        parts = np.split(np.arange(arguments.count), range(size, arguments.count, size))
        return (Drawn(places, places, pixels(places.tolist())) for places in parts)

    from trainer.evaluation.filtering import without_copies
    from trainer.ranks import Ranks
    from trainer.run.reference import Request, copy_search, named_data, training_data

    cycle, request = pipeline.label_indices(arguments.label), Request(arguments.data, {})
    own = None if arguments.data else training_data(Ranks(), model, request)
    data = own or named_data(Ranks(), model.config, request)
    if not (search := copy_search(data, model.classes, pipeline.device)).can_judge:
        raise UserError("copying cannot be judged against fewer than 3 different images, so --no-copies cannot be kept")
    return without_copies(pixels, search, arguments.count, cycle, size)


def save(drawn: Iterator["Drawn"], pipeline: "Pipeline", arguments: argparse.Namespace, out: Path | None) -> int:
    import numpy as np

    from trainer.data.pictures import grid, save_picture
    from trainer.data.saving import save_image
    from trainer.evaluation.features import as_rgb
    from trainer.evaluation.layouts import COLUMNS, sorted_sheet
    from trainer.progress import Progress
    from trainer.sampling.files import sample_batch, sample_name, write_metadata

    labels = pipeline.labels_of(range(arguments.count), arguments.label)
    names = [pipeline.classes[label] for label in labels] if pipeline.classes else None
    dataset, suffix = pipeline.config.dataset, arguments.format
    indices: dict[int, int] = {}
    kept: dict[int, np.ndarray] = {}
    copies: list[int] = []
    with ExitStack() as stack:
        progress = stack.enter_context(closing(Progress("Sample", arguments.count)))
        shape = (arguments.count, *pipeline.config.image_size, 3)
        append = arguments.npz and stack.enter_context(sample_batch(arguments.npz, shape, labels if names else None))
        # Even an interrupted command leaves its files with their labels.
        stack.callback(lambda: write_metadata(out, indices, names, arguments.seed, suffix) if out and indices else None)
        for batch in drawn:
            if out:
                out.mkdir(parents=True, exist_ok=True)
                for place in batch.left_out.tolist():
                    (out / sample_name(place, suffix)).unlink(missing_ok=True)  # one that --overwrite was to replace
                for place, image in zip(batch.places.tolist(), batch.pixels, strict=True):
                    save_image(image, out / sample_name(place, suffix), dataset.range, dataset.dtype)
            if append:
                append(as_rgb(batch.pixels).permute(0, 2, 3, 1).numpy())
            if arguments.grid:
                kept |= zip(batch.places.tolist(), batch.pixels, strict=True)
            indices |= zip(batch.places.tolist(), batch.indices.tolist(), strict=True)
            copies += batch.left_out.tolist()
            progress.advance(len(batch.places))
    if arguments.no_copies:
        report_copies(copies, indices, arguments.count, names)
    if not indices:
        raise UserError("every sample was a near-copy of a training image, so there are none to write")
    if arguments.grid:
        images, shown = np.stack([kept[place] for place in sorted(kept)]), np.array(labels)[sorted(kept)]
        columns = max(COLUMNS, round(len(images) ** 0.5))
        picture = grid(images, columns) if arguments.plain else sorted_sheet(images, shown, pipeline.classes)
        save_picture(picture, arguments.grid)
    return len(indices)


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
