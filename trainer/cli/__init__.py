"""The `imago` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`.

Those import heavy libraries inside `run`, so that help and bad options answer at once.
"""

import argparse
import gc
import importlib
import os
import platform
import re
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from trainer.errors import NOT_ON_WINDOWS, RankError, UserError, is_from_network
from trainer.progress import as_text, logging_to_console

SECONDS_FOR_MAIN_TO_REPORT = 10
COMMANDS = {
    "train": "Train a model, or continue the run in the same folder.",
    "sample": "Draw images from a run, a checkpoint or an export.",
    "evaluate": "Score a model's samples, or a folder of images, against real ones.",
    "compare": "Score several runs, checkpoints or exports on the same real images, side by side.",
    "settings": "Show the sampling options of a run or an export, or save others into it.",
    "report": "Write a run's report without its training images, to share.",
    "inspect": "Show what a model would see of some data, and account for every file.",
    "export": "Write a model's EMA weights as a folder to share.",
    "cache": "List the prepared images in the cache, or clear them.",
    "status": "Say where the run with these training options is, and how it stands.",
    "sync": "Send Weights & Biases whatever it lacks of a run.",
    "launch-files": "Write the Accelerate config and the SLURM job script into a folder.",
}


class Parser(argparse.ArgumentParser):
    def _parse_optional(self, arg_string: str) -> Any:
        """argparse would take `-1024,3071` for an option."""
        return None if re.match(r"-\.?\d", arg_string) else super()._parse_optional(arg_string)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


class Version(argparse.Action):
    """argparse's own would have every command look the version up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version

        print(f"imago {version('imago-diffusion')}")
        parser.exit()


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="imago", description="Train image diffusion models.", allow_abbrev=False)
    parser.add_argument("--version", action=Version, nargs=0, help="Show the version.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if list(argv[:1]) == [name]:
            if name != "sample" and platform.system() == "Windows":
                raise UserError(NOT_ON_WINDOWS)
            module = importlib.import_module(f"trainer.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            return command.parse_args(argv[1:], argparse.Namespace(command=module.run))
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    """Results go to stdout. Everything else goes through the `trainer` logger to stderr, from the main rank only."""
    gc.set_threshold(100_000)  # importing torch would otherwise spend a second collecting garbage
    is_main = os.environ.get("RANK", "0") == "0"
    if not (is_main and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with logging_to_console():
            arguments = parse(sys.argv[1:] if argv is None else argv)
            arguments.command(arguments)
    except (UserError, OSError) as error:
        if isinstance(error, OSError) and is_from_network(error):
            raise
        if not is_main and isinstance(error, UserError) and not isinstance(error, RankError):
            # The main rank has the same message, and once it has exited the launcher ends this one.
            time.sleep(SECONDS_FOR_MAIN_TO_REPORT)
        sys.exit(f"error: {as_text(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
