"""`imago status`."""

import argparse
import json

from trainer.commands import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the whole status, and the folder, as JSON.")
    train.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    """Prints the state, the last saved step and the folder. A killed run still says that it is running."""
    _, folder = train.read_request(arguments)
    status = {"state": "new", "saved_step": 0, "folder": str(folder.path)} | folder.status()
    print(json.dumps(status) if arguments.json else "{state} {saved_step} {folder}".format(**status))
