"""`imago inspect`: what a model would see of some data."""

import argparse
import io
import json
import logging
import sys
from pathlib import Path

from trainer.cli.arguments import add_format_argument, picture_path
from trainer.cli.outputs import check_outputs, data_files
from trainer.config.dataset import DatasetConfig
from trainer.config.flags import add_flags, read_flags
from trainer.config.section import Section, Size

logger = logging.getLogger(__name__)


class Options(Section):
    size: Size = (64, 64)
    """Side of the prepared images, or HEIGHTxWIDTH."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", metavar="DATA", help="Anything that --data takes [the built-in butterflies]")
    add_flags(parser, Options)
    parser.add_argument("--json", action="store_true", help="Print the report as one JSON object.")
    parser.add_argument("--save", type=Path, metavar="DIR", help="Write each prepared image there.")
    add_format_argument(parser)
    parser.add_argument("--sheet", type=picture_path, metavar="FILE", help="Where the contact sheet goes. [the cache]")
    parser.add_argument("--overwrite", action="store_true", help="Let --save and --sheet replace files, except inputs.")
    add_flags(parser, DatasetConfig, "dataset.")


def run(arguments: argparse.Namespace) -> None:
    from trainer.data import inspection
    from trainer.data.image_set import CONTACT_SHEET
    from trainer.data.inspection import contact_sheet, files_for
    from trainer.data.pictures import save_picture
    from trainer.data.prepare import prepare
    from trainer.data.saving import save_image

    size, options = read_flags(arguments, Options).size, read_flags(arguments, DatasetConfig, "dataset.")
    images = prepare(arguments.data, size, options)
    files = files_for(images, arguments.save, arguments.format) if arguments.save else []
    outputs = [*files, arguments.sheet] if arguments.sheet else files
    check_outputs(outputs, data_files(arguments.data, options.table), arguments.overwrite, arguments.save)
    if arguments.save:
        for row, file in enumerate(files):
            save_image(images.pixels[row], file, images.range, options.dtype or images.number_type)
        logger.info(f"Saved the prepared images in {arguments.save}")
    sheet = None
    if len(images):
        sheet = arguments.sheet or images.folder / CONTACT_SHEET
        save_picture(contact_sheet(images), sheet)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal's encoding lacks
    objection = images.objection(may_reduce=options.keeps_depth is False)
    if arguments.json:
        print(json.dumps(inspection.as_json(images, sheet, objection)))
    else:
        print("\n".join(inspection.as_lines(images, sheet, objection)))
