"""`imago status`."""

import argparse
import json

from trainer.cli import train
from trainer.config.precedence import new_config
from trainer.run.request import is_trial


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print all of it as JSON, with `folder` and `trial`.")
    train.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    """Prints the state, the last saved step and the folder. A killed run still says that it is running."""
    given, folder = train.read_request(arguments)
    status = {"state": "new", "saved_step": 0, "folder": str(folder.path)} | folder.status()
    status["trial"] = is_trial(new_config(given))
    print(json.dumps(status) if arguments.json else "{state} {saved_step} {folder}".format(**status))
