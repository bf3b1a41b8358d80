"""`imago evaluate`."""

import argparse
import json
import os
from itertools import chain
from pathlib import Path

from trainer.cli.arguments import add_model_arguments, open_source, picture_path, pipeline_of
from trainer.cli.outputs import check_outputs, data_files, model_files, model_inputs, shortened
from trainer.cli.scoring import add_scoring_arguments, joined_device, request_of
from trainer.config.flags import given_flags, read_flags
from trainer.config.model import SamplingConfig
from trainer.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.epilog = "RUN may also be a folder of images, to score against --data."
    parser.add_argument("--size", help="For a folder of images: the size at which both sides are compared. [64]")
    parser.add_argument("--copies-only", action="store_true", help="Measure copying alone, which needs no download.")
    parser.add_argument(
        "--neighbours", type=picture_path, metavar="FILE", help="Where the picture of the likeliest copies goes."
    )
    parser.add_argument("--list", type=Path, metavar="FILE", help="A CSV of each sample's nearest file and score.")
    parser.add_argument("--statistics", type=Path, metavar="FILE", help="An .npz of Inception's mu and sigma, for FID.")
    add_scoring_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    read_flags(arguments, SamplingConfig)

    from trainer.evaluation.features import FEATURE_NETWORKS
    from trainer.evaluation.tables import evaluation_table
    from trainer.ranks import Ranks, disband
    from trainer.run.candidates import folder_candidates, model_candidates, real_images, with_cases
    from trainer.run.evaluation import evaluate, read_moments
    from trainer.storage.opening import holds_images

    device, ranks, request = joined_device(), Ranks(), request_of(arguments, not arguments.copies_only)
    model, own_picture = None if holds_images(Path(arguments.source)) else open_source(arguments), None
    if model and arguments.size:
        raise UserError("--size is for a folder of images; a model is scored at its own size")
    if model:
        pipeline, sampling = pipeline_of(model, arguments, device), given_flags(arguments, SamplingConfig)
        real = real_images(ranks, model, request)
        pipeline = with_cases(ranks, pipeline, real[0], request)
        candidates = model_candidates(model, pipeline, real, request, arguments.seed, sampling)
        if model.run and real[1] and not arguments.neighbours and os.access(model.run.samples, os.W_OK):
            own_picture = model.run.picture(f"neighbours_{model.step:08d}")
    elif given_flags(arguments, SamplingConfig):
        raise UserError(f"{arguments.source} holds images and no model, so sampling options have no effect on it")
    else:
        candidates = folder_candidates(ranks, arguments.source, arguments.size, request)

    def check(files: list[Path | None], overwrite: bool) -> None:
        source = model_inputs(arguments.source, model) if model else data_files(arguments.source)
        others = (
            data_files(arguments.data, arguments.pairs),
            model_files(arguments.weights),
            filter(None, [arguments.statistics]),
        )
        check_outputs(filter(None, files), chain(source, *others), overwrite)

    if model and model.config.condition.takes_image and (arguments.neighbours or arguments.list):
        raise UserError("copies are not sought for a model that takes an image, so --neighbours and --list have none")
    ranks.from_main(lambda: check([arguments.neighbours, arguments.list], arguments.overwrite))
    ranks.from_main(lambda: check([own_picture], overwrite=True))  # the run's picture of this step is redrawn
    # Loaded first, so that a failed download wastes no sampling.
    size = candidates.reference.images.pixels.shape[1:3]
    network = FEATURE_NETWORKS[arguments.features](arguments.weights, size, device) if request.is_scored else None
    moments = read_moments(arguments.statistics, network) if arguments.statistics else None
    evaluation = evaluate(ranks, candidates, request, network, device, moments)
    disband()
    if not evaluation:
        return
    result, picture = evaluation.result, None
    if evaluation.search:
        if picture := arguments.neighbours or own_picture:
            evaluation.save_neighbours(picture)
        if arguments.list:
            evaluation.save_list(arguments.list)
        result = result | {"neighbours": picture and str(picture)}
    evaluation.keep_with_run()
    print(json.dumps(result) if arguments.json else evaluation_table(result, picture and shortened(picture)))
