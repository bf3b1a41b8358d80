"""`imago settings`."""

import argparse
import logging
import shlex

from trainer.config.flags import add_flags, flag, given_flags, read_flags
from trainer.config.model import SamplingConfig
from trainer.files import expanded

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="A run, or an export's folder.")
    add_flags(parser, SamplingConfig, show_defaults=False)


def as_flags(settings: SamplingConfig) -> str:
    return " ".join(f"{flag(name)} {value}" for name, value in settings.model_dump(exclude_none=True).items())


def run(arguments: argparse.Namespace) -> None:
    read_flags(arguments, SamplingConfig)

    from trainer.sampling.model_card import note_changed_sampling
    from trainer.storage.opening import open_model
    from trainer.storage.settings import save_sampling

    model = open_model(arguments.source)
    if changes := given_flags(arguments, SamplingConfig):
        folder, before = expanded(arguments.source), model.config.sampling
        save_sampling(model, folder, changes)
        model, source = open_model(arguments.source), shlex.quote(arguments.source)
        if not model.run:
            note_changed_sampling(folder, as_flags(before), as_flags(model.config.sampling))
        again = f"imago train --out {source}" if model.run else f"imago evaluate {source} --data DATA"
        if model.config.condition.takes_image:
            logger.info("Saved.")
        else:
            logger.warning("Saved. Copying was measured with the old settings; `%s` measures it with these.", again)
    print(as_flags(model.config.sampling))
