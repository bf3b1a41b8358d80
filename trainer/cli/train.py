"""`imago train`."""

import argparse
import logging
import shlex
from pathlib import Path

import psutil

from trainer.config.flags import Options, add_flags, given_flags
from trainer.config.precedence import given_options
from trainer.config.run import Config
from trainer.launcher import launcher
from trainer.run.request import is_trial, requested_folder, settled_config
from trainer.storage.run_folder import RunFolder
from trainer.text import printable

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="YAML options, between the recipe and the flags.")
    add_flags(parser, Config)


def read_request(arguments: argparse.Namespace) -> tuple[Options, RunFolder]:
    given = given_options(given_flags(arguments, Config), arguments.config)
    return given, requested_folder(given)


def run(arguments: argparse.Namespace) -> None:
    given, folder = read_request(arguments)
    config, _ = settled_config(given, folder)
    if config.data is None:
        logger.info("No --data was given, so this trains on the built-in butterflies, which are drawn by code.")

    from trainer.ranks import disband
    from trainer.run.launch import launch

    launch(given, folder, started=(launcher() or psutil.Process()).create_time())
    disband()
    if not is_trial(config) and folder.status().get("state") == "finished":
        show_results(folder)


def show_results(folder: RunFolder) -> None:
    for title, path in (
        ("Samples", folder.picture("final")),
        ("Steered", folder.picture("described")),
        ("Report", folder.report_file),
    ):
        if path.exists():
            logger.info("%-10s %s", title, path)
    quoted = shlex.quote(str(folder.path))
    as_values = " --format tiff" if (config := folder.read_config()) and config.dataset.range else ""
    logger.info("%-10s imago sample %s %s --out samples%s", "Next", quoted, what_to_give(config or Config()), as_values)
    logger.info("%-10s imago evaluate %s", "", quoted)
    logger.info("%-10s imago export %s --out model", "", quoted)


def what_to_give(config: Config) -> str:
    options = config.condition
    flags = ["--input FILE" if options.takes_image else "--count 16"]
    if options.inpaint:
        flags.append("--mask FILE")
    if options.text:
        flags.append("--prompt TEXT")
    if options.columns:
        flags.append(f"--set {shlex.quote(printable(options.columns[0]))}=VALUE")
    return " ".join(flags)
