"""`imago settings`."""

import argparse
import logging
import shlex
from pathlib import Path

from trainer.config.flags import add_flags, flag, given_flags, read_flags
from trainer.config.model import SamplingConfig

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="A run, or an export's folder.")
    add_flags(parser, SamplingConfig, show_defaults=False)


def run(arguments: argparse.Namespace) -> None:
    read_flags(arguments, SamplingConfig)

    from trainer.storage.opening import open_model
    from trainer.storage.settings import save_sampling

    model = open_model(arguments.source)
    if changes := given_flags(arguments, SamplingConfig):
        save_sampling(model, Path(arguments.source).expanduser(), changes)
        model, source = open_model(arguments.source), shlex.quote(arguments.source)
        again = f"imago train --out {source}" if model.run else f"imago evaluate {source} --data DATA"
        if model.config.condition.takes_image:
            logger.info("Saved.")
        else:
            logger.warning("Saved. Copying was measured with the old settings; `%s` measures it with these.", again)
    settings = model.config.sampling.model_dump(exclude_none=True)
    print(" ".join(f"{flag(name)} {value}" for name, value in settings.items()))
