"""`imago report`."""

import argparse
import logging
from pathlib import Path

from trainer.cli.outputs import check_outputs, model_files
from trainer.errors import UserError
from trainer.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", type=Path, help="A run folder.")
    parser.add_argument("--out", type=Path, metavar="FILE", required=True, help="The page, such as shared.html.")
    parser.add_argument("--overwrite", action="store_true", help="Replace that file, unless it is an input.")


def run(arguments: argparse.Namespace) -> None:
    if not (folder := RunFolder(arguments.source)).is_run():
        raise UserError(f"{folder.path} is not a run folder")
    if arguments.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{arguments.out} must end in .html")

    from trainer.evaluation.report import write_report

    check_outputs([arguments.out], model_files(str(folder.path)), arguments.overwrite)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    write_report(folder, folder.metrics(), shared_as=arguments.out)
    logger.info("Wrote %s, without training images, file names, or samples of steps that may copy.", arguments.out)
