"""`imago evaluate`."""

import argparse
import json
from itertools import chain
from pathlib import Path
from typing import Any

from trainer.cli.arguments import add_model_arguments, natural, open_source, picture_path, pipeline_of, positive
from trainer.cli.outputs import check_outputs, data_files, model_files, model_inputs
from trainer.config.dataset import DatasetConfig
from trainer.config.flags import add_flags, given_flags, read_flags
from trainer.config.model import SamplingConfig

ROWS = {None: "samples", "at_real_count": "samples", "real": "real images"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.epilog = "RUN may also be a folder of images, to score against --data."
    parser.add_argument("--data", metavar="SOURCE", help="The real images; by default the run's own.")
    parser.add_argument(
        "--count", type=positive, help="Images to score; by default half as many as there are real ones."
    )
    parser.add_argument("--seed", type=natural, default=0, help="Of the samples. [0]")
    parser.add_argument("--size", help="For a folder of images: the size at which both sides are compared. [64]")
    parser.add_argument(
        "--features", choices=["dinov2", "inception"], default="dinov2", help="Feature network. [dinov2]"
    )
    parser.add_argument("--weights", metavar="PATH", help="Its weights on disk: DINOv2's folder, or Inception's file.")
    parser.add_argument("--copies-only", action="store_true", help="Measure copying alone, which needs no download.")
    parser.add_argument(
        "--neighbours", type=picture_path, metavar="FILE", help="Where the picture of the likeliest copies goes."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace that file, unless it is an input.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    add_flags(parser, SamplingConfig, show_defaults=False)
    add_flags(parser, DatasetConfig, "dataset.", show_defaults=False)


def run(arguments: argparse.Namespace) -> None:
    read_flags(arguments, SamplingConfig)

    from accelerate import PartialState

    from trainer import hardware
    from trainer.meeting import join
    from trainer.ranks import Ranks, disband
    from trainer.run.evaluation import Request, comparison_of_images, comparison_of_model, evaluate
    from trainer.storage.opening import holds_images

    join(kind := hardware.default_device().type)
    device = PartialState(cpu=kind == "cpu").device
    hardware.tune(device)
    ranks = Ranks()
    request = Request(arguments.data, given_flags(arguments, DatasetConfig, "dataset."), arguments.count)
    if holds_images(Path(arguments.source)):
        comparison = comparison_of_images(ranks, arguments.source, arguments.size, request)
        source_files = data_files(arguments.source)
    else:
        model = open_source(arguments)
        sampling = given_flags(arguments, SamplingConfig)
        pipeline = pipeline_of(model, arguments, device)
        comparison = comparison_of_model(ranks, model, pipeline, request, arguments.seed, sampling)
        source_files = model_inputs(arguments.source, model)
    if picture := arguments.neighbours or comparison.neighbours:
        inputs = chain(source_files, data_files(arguments.data), model_files(arguments.weights))
        # The run's own picture of this step is redrawn without asking.
        ranks.from_main(lambda: check_outputs([picture], inputs, arguments.overwrite or not arguments.neighbours))
    features = None if arguments.copies_only else arguments.features
    result = evaluate(ranks, comparison, features, arguments.weights, arguments.neighbours, device)
    disband()
    if ranks.is_main:
        print(json.dumps(result) if arguments.json else table(result))


def table(result: dict[str, Any]) -> str:
    lines = []
    if "features" in result:
        lines += [
            f"Features: {result['features']}",
            f"{'':12}{'count':>12}{'FID':>9}{'KID':>19}{'precision':>11}{'recall':>8}",
        ]
        for key, title in ROWS.items():
            if row := result.get(key) if key else result:
                counts, kid = f"{row['count']} : {row['reference_count']}", f"{row['kid']:.3f} ± {row['kid_std']:.3f}"
                lines.append(
                    f"{title:12}{counts:>12}{row['fid']:9.1f}{kid:>19}{row['precision']:11.2f}{row['recall']:8.2f}"
                )
    if result["copy_rate"] is None:
        return "\n".join([*lines, "Copying cannot be judged against fewer than 3 different images."])
    lines.append(
        f"Copy rate: {result['copy_rate']:.1%} of {result['count']} samples are near-copies of {result['copies_of']}; "
        f"{result['unseen_copy_rate']:.1%} of other real images are."
    )
    return "\n".join([*lines, *[f"The closest pairs: {result['neighbours']}"] * bool(result["neighbours"])])
