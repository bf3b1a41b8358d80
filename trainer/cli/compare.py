"""`imago compare`."""

import argparse
import json
import logging
import os
from itertools import chain
from pathlib import Path

from trainer.cli.arguments import add_choice_arguments, open_source, picture_path, pipeline_of
from trainer.cli.outputs import check_outputs, data_files, model_files, model_inputs, shortened
from trainer.cli.scoring import add_scoring_arguments, joined_device, request_of
from trainer.config.flags import Options, flatten, given_flags, read_flags, validate
from trainer.config.model import SamplingConfig
from trainer.errors import UserError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="RUN", help="Runs, checkpoints, exports or diffusers pipelines.")
    add_choice_arguments(parser)
    parser.add_argument(
        "--try",
        dest="variants",
        action="append",
        default=[],
        metavar="NAME=VALUE,...",
        help="Also score each with these sampling options, such as steps=30,guidance=2; may be repeated.",
    )
    parser.add_argument(
        "--grid",
        type=picture_path,
        metavar="FILE",
        help="The picture; by default the first run's samples/comparison.png.",
    )
    add_scoring_arguments(parser)


def variant_of(text: str) -> Options:
    pairs = [pair.split("=", 1) for pair in text.split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise UserError(f"--try takes NAME=VALUE, with commas between, such as steps=30,guidance=2; not {text!r}")
    options = flatten({name: value.strip() for name, value in pairs}, SamplingConfig)
    validate(SamplingConfig, options)
    return options


def run(arguments: argparse.Namespace) -> None:
    read_flags(arguments, SamplingConfig)
    variants: dict[str, Options] = {"": {}} | {f" {text}": variant_of(text) for text in arguments.variants}

    from trainer.data.pictures import save_picture
    from trainer.evaluation.features import FEATURE_NETWORKS
    from trainer.evaluation.tables import comparison_table
    from trainer.ranks import Ranks, disband
    from trainer.run.comparison import Entry, check_comparable, compare

    device, ranks, sampling = joined_device(), Ranks(), given_flags(arguments, SamplingConfig)
    models = {source: open_source(arguments, source) for source in arguments.sources}
    entries = [
        Entry(name + title, models[name], sampling | more) for name in models for title, more in variants.items()
    ]
    check_comparable(entries)
    runs = [model.run for model in models.values() if model.run and os.access(model.run.samples, os.W_OK)]
    picture = arguments.grid or (runs[0].picture("comparison") if runs else Path("comparison.png"))
    inputs = chain(
        *map(model_inputs, models, models.values()),
        data_files(arguments.data, arguments.pairs),
        model_files(arguments.weights),
    )
    ranks.from_main(lambda: check_outputs([picture], inputs, arguments.overwrite or bool(runs and not arguments.grid)))
    network = FEATURE_NETWORKS[arguments.features](arguments.weights, entries[0].model.config.image_size, device)
    request = request_of(arguments)
    found = compare(
        ranks, entries, lambda model: pipeline_of(model, arguments, device), request, network, arguments.seed, device
    )
    disband()
    if found:
        save_picture(found[1], picture)
        print(json.dumps(found[0]) if arguments.json else comparison_table(found[0]))
        logger.info("The same seeds and classes, a row for each: %s", shortened(picture))
