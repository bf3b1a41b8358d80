"""`imago sync`."""

import argparse
from pathlib import Path

from trainer.errors import UserError
from trainer.storage.run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="A run folder.")
    for name in ("project", "entity"):
        parser.add_argument(f"--wandb.{name}", dest=name, help=f"By default the {name} that training chose.")


def run(arguments: argparse.Namespace) -> None:
    """Prints the W&B run's address."""
    folder = RunFolder(arguments.folder)
    if not (config := folder.read_config()):
        raise UserError(f"{folder.path} is not a run folder")
    given = {f"wandb.{name}": value for name in ("project", "entity") if (value := getattr(arguments, name))}

    from trainer.tracking.wandb_sync import sync

    print(sync(config.updated(given), folder))
