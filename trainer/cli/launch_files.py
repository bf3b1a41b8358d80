"""`imago launch-files`."""

import argparse
import logging
from importlib.resources import files
from pathlib import Path

from trainer.cli.outputs import check_outputs

logger = logging.getLogger(__name__)
NAMES = ("accelerate_config.yaml", "launch/train.sbatch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="Where they go. [the current folder]")
    parser.add_argument("--overwrite", action="store_true", help="Replace files of the same names.")


def run(arguments: argparse.Namespace) -> None:
    targets = [arguments.out / name for name in NAMES]
    sources = [Path(str(files("trainer") / "launch_files" / target.name)) for target in targets]
    check_outputs(targets, sources, arguments.overwrite)
    for source, target in zip(sources, targets, strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source.read_bytes())
    logger.info("Wrote %s", " and ".join(map(str, targets)))
