"""`imago sample`: its options, and which of them go together."""

import argparse
import logging
from itertools import chain
from pathlib import Path

from trainer.cli.arguments import add_format_argument, add_model_arguments, natural, open_source, picture_path, positive
from trainer.cli.outputs import check_outputs, data_files, local_paths, model_inputs
from trainer.config.flags import add_flags, read_flags
from trainer.config.model import SamplingConfig
from trainer.errors import UserError
from trainer.text import counted

logger = logging.getLogger(__name__)
COUNT = 16
NEEDS = {"data": "no_copies", "frames": "interpolate"}
CLASHES = [
    ("no_copies", ("npz", "trajectory"), "which shows the model as it is"),
    ("input", ("no_copies", "npz"), "which is for new images of the model's own size"),
    ("input", ("trajectory",), "which shows only how a plain sample is drawn"),
    ("tile", ("trajectory",), "which shows only how a plain sample is drawn"),
    ("interpolate", ("out", "grid", "npz", "trajectory", "no_copies"), "as it writes one animation and nothing else"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--count", type=positive, help=f"How many images. [{COUNT}, or one for each input]")
    add("--seed", type=natural, default=0, help="Image i of a seed is the same at any count. [0]")
    add("--out", type=Path, metavar="DIR", help="Folder for numbered files and their metadata.csv. [samples]")
    add_format_argument(parser)
    add("--grid", type=picture_path, metavar="FILE", help="One picture of all the images, enlarged and by class.")
    add("--plain", action="store_true", help="Make that grid, or a walk, at the images' own size and without names.")
    add("--trajectory", type=picture_path, metavar="FILE", help="The denoising; an animation if it ends in .gif.")
    add("--npz", type=Path, metavar="FILE", help="All the images as one array, for guided-diffusion's evaluator.")
    add("--no-copies", action="store_true", help="Draw again in place of each near-copy of a training image.")
    add("--data", metavar="SOURCE", help="For --no-copies, the training images; by default the run's own.")
    add("--batch", type=positive, help="Images at a time; lower it to save memory.")
    add("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="mps is Apple's GPU.")
    add("--overwrite", action="store_true", help="Replace files that exist, except inputs.")

    add = parser.add_argument_group("steering", "Each may be repeated, and the images take them in turn.").add_argument
    add("--class", dest="label", action="append", metavar="NAME", help="Only this class. [each; with --input, none]")
    add("--prompt", action="append", metavar="TEXT", help="For a model that was trained with --condition.text.")
    add("--set", type=assignment, action="append", metavar="NAME=VALUE", help="Fix one of --condition.columns.")

    add = parser.add_argument_group("editing").add_argument
    add("--input", metavar="FILE|DIR", help="Images to vary or fill, or for a model that was trained to take one.")
    add("--mask", metavar="FILE|DIR", help="White is redrawn, and the rest stays. A folder's are paired by name.")
    add("--strength", type=float, metavar="S", help="From 0, the input, to 1, a new image. [0.5; with --mask, 1]")
    add("--tile", action="store_true", help="Make opposite edges join, for seamless textures.")
    add(
        "--interpolate",
        type=Path,
        metavar="FILE",
        help="An animation (.gif, .webp, .png) through several classes, prompts or values, or --count images. [4]",
    )
    add("--frames", type=positive, help="Of that animation, from each image to the next. [24]")
    add_flags(parser, SamplingConfig, show_defaults=False)


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name.strip(), value


def check_together(arguments: argparse.Namespace) -> None:
    flags = {name: f"--{name.replace('_', '-')}" for name, value in vars(arguments).items() if value}
    for name, needed in NEEDS.items():
        if name in flags and needed not in flags:
            raise UserError(f"{flags[name]} is for --{needed.replace('_', '-')}")
    for name, others, reason in CLASHES:
        if name in flags and (other := next(filter(flags.__contains__, others), None)):
            raise UserError(f"{flags[name]} does not go with {flags[other]}, {reason}")
    if arguments.interpolate and arguments.format != "png":
        raise UserError("--interpolate does not go with --format, as it writes one animation and nothing else")


def run(arguments: argparse.Namespace) -> None:
    read_flags(arguments, SamplingConfig)
    check_together(arguments)
    named = [path for path in (arguments.grid, arguments.trajectory, arguments.npz, arguments.interpolate) if path]
    out = arguments.out or (None if named and arguments.format == "png" else Path("samples"))

    from trainer.cli.sample_drawing import Request, draw, draw_walk
    from trainer.hardware import memory_advice
    from trainer.sampling.files import METADATA, require_animation, sample_name

    if arguments.interpolate:
        require_animation(arguments.interpolate)
    with memory_advice("sampling. Lower --batch."):
        model = open_source(arguments)
        request = Request.of(model, arguments, COUNT)
        names = [*(sample_name(place, arguments.format) for place in range(request.count)), METADATA]
        given = chain(local_paths(arguments.input), local_paths(arguments.mask), request.edit.files())
        inputs = chain(given, model_inputs(arguments.source, model), data_files(arguments.data))
        check_outputs([*(out / name for name in names if out), *named], inputs, arguments.overwrite, out)
        count = draw_walk(request, arguments) if arguments.interpolate else draw(request, arguments, out)
    written = [f"{counted(count, 'image')} and {METADATA} to {out}"] if out else []
    logger.info("Wrote %s", ", ".join([*written, *map(str, named)]))
    if model.config.dataset.range and arguments.format == "png" and not arguments.interpolate:
        logger.warning("These are 8-bit previews. --format tiff or npy gives the values in the data's own units.")
