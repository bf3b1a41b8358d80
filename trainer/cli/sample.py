"""`imago sample`."""

import argparse
import logging
from contextlib import closing
from pathlib import Path

from trainer.cli.arguments import add_model_arguments, natural, open_source, picture_path, pipeline_of, positive
from trainer.cli.outputs import check_outputs, model_inputs
from trainer.config.flags import add_flags, given_flags, read_flags
from trainer.config.model import SamplingConfig
from trainer.storage.saved_model import SavedModel

logger = logging.getLogger(__name__)
TRAJECTORY_SAMPLES, PICTURE_FRAMES, ANIMATION_FRAMES = 8, 11, 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--count", type=positive, default=16, help="How many images. [16]")
    parser.add_argument("--seed", type=natural, default=0, help="Image i of a seed is the same at any count. [0]")
    parser.add_argument("--class", dest="label", metavar="NAME", help="Draw this class only; by default each in turn.")
    parser.add_argument("--out", type=Path, metavar="DIR", help="Folder for numbered PNG files. [samples]")
    parser.add_argument("--grid", type=picture_path, metavar="FILE", help="One picture of all the images.")
    parser.add_argument(
        "--trajectory", type=picture_path, metavar="FILE", help="The denoising; an animation if it ends in .gif."
    )
    parser.add_argument("--batch", type=positive, help="Images at a time; lower it to save memory.")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="mps is Apple's GPU.")
    parser.add_argument("--overwrite", action="store_true", help="Replace files that exist, except inputs.")
    add_flags(parser, SamplingConfig, show_defaults=False)


def run(arguments: argparse.Namespace) -> None:
    read_flags(arguments, SamplingConfig)
    pictures = [path for path in (arguments.grid, arguments.trajectory) if path]
    out = arguments.out or (None if pictures else Path("samples"))
    files = [out / f"{index:05d}.png" for index in range(arguments.count)] if out else []

    from trainer.hardware import memory_advice

    with memory_advice("sampling. Lower --batch."):
        model = open_source(arguments)
        check_outputs([*files, *pictures], model_inputs(arguments.source, model), arguments.overwrite, out)
        draw(model, arguments, files)
    logger.info("Wrote %s", ", ".join([*[f"{len(files)} images to {out}"] * bool(out), *map(str, pictures)]))


def draw(model: SavedModel, arguments: argparse.Namespace, files: list[Path]) -> None:
    import numpy as np

    from trainer.data.pictures import grid, save_picture, to_pil
    from trainer.evaluation.layouts import COLUMNS, save_trajectory
    from trainer.hardware import default_device
    from trainer.progress import Progress
    from trainer.run.apple_gpu import check_against_cpu

    pipeline = pipeline_of(model, arguments, device := default_device(arguments.device))
    check_against_cpu(pipeline, device)
    indices, options = range(arguments.count), {"label": arguments.label, **given_flags(arguments, SamplingConfig)}
    if files or arguments.grid:
        kept = []
        with closing(Progress("Sample", len(indices))) as progress:
            for batch in pipeline.batches(indices, arguments.seed, batch=arguments.batch, **options):
                for image, path in zip(batch, files[progress.done : progress.done + len(batch)], strict=False):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    to_pil(image).save(path)
                kept += [batch] if arguments.grid else []
                progress.advance(len(batch))
        if arguments.grid:
            save_picture(grid(np.concatenate(kept), max(COLUMNS, round(len(indices) ** 0.5))), arguments.grid)
    if path := arguments.trajectory:
        frames = ANIMATION_FRAMES if path.suffix.lower() == ".gif" else PICTURE_FRAMES
        save_trajectory(pipeline.trajectory(indices[:TRAJECTORY_SAMPLES], arguments.seed, frames, **options), path)
