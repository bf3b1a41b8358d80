"""The `imago` command."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from trainer.errors import UserError

COMMANDS = {
    "train": "Train a model, or continue the run in the same folder.",
    "sample": "Draw images from a run, a checkpoint or an export.",
    "evaluate": "Score a model's samples, or a folder of images, against real ones.",
    "inspect": "Show what a model would see of some data, and account for every file.",
    "export": "Write a model's EMA weights as a folder to share.",
    "cache": "List the prepared images in the cache, or clear them.",
    "status": "Say where the run with these training options is, and how it stands.",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="imago", description="Train image diffusion models.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if list(argv[:1]) == [name]:
            module = importlib.import_module(f"trainer.commands.{name}")
            module.add_arguments(command)
            return command.parse_args(argv[1:], argparse.Namespace(command=module.run))
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    """Results go to stdout. Everything else goes through the `trainer` logger to stderr, from the main rank only."""
    is_main = os.environ.get("RANK", "0") == "0"
    logger = logging.getLogger("trainer")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO if is_main else logging.ERROR)
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        arguments.command(arguments)
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
