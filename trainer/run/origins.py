"""Where a run's training and held-out images come from, and preparing them once for all ranks."""

import logging
from pathlib import Path

from trainer.config.dataset import DatasetConfig
from trainer.config.run import Config
from trainer.data.image_set import ImageSet
from trainer.data.prepare import prepare
from trainer.data.recovery import Origin
from trainer.data.selection import fingerprint_of
from trainer.errors import UserError
from trainer.ranks import Ranks

logger = logging.getLogger(__name__)
SPLIT = "split:"  # and then the split of the data that is held out


def origins(config: Config) -> dict[str, Origin]:
    """By option: the data, and any source of held-out images. The config has to have the data's values."""
    options = config.dataset.as_trained()
    found = {"data": Origin(config.data, config.image_size, options)}
    if isinstance(config.held_out, str) and config.held_out.startswith(SPLIT):
        split = options.model_copy(update={"split": config.held_out.removeprefix(SPLIT)})
        found["held_out"] = Origin(config.data, config.image_size, split)
    elif isinstance(config.held_out, str):
        whole = options.model_copy(update=dict.fromkeys(("name", "split", "revision", "folder")))
        found["held_out"] = Origin(config.held_out, config.image_size, whole)
    return found


def prepared(ranks: Ranks, source: str | None, size: tuple[int, int], options: DatasetConfig) -> ImageSet:
    """The main rank prepares. Another node does so too only if it cannot see that cache."""

    def on_main() -> Path:
        images = prepare(source, size, options)
        for line in images.summary():
            logger.info("%s", line)
        if objection := images.objection(may_reduce=options.keeps_depth is False):
            raise UserError(objection)
        return images.folder

    folder = ranks.from_main(on_main)
    own = ranks.each(lambda: folder if folder.exists() else prepare(source, size, options).folder)
    images = ImageSet.open(own[ranks.index]).within(options.range)
    if len(set(ranks.gathered(fingerprint_of(images.ids, images.labels)))) > 1:
        raise UserError(f"the nodes found different images in {images.source}; give them the same, or one IMAGO_CACHE")
    return images


def with_values_of(images: ImageSet, config: Config) -> Config:
    """Fills in the data's channels, range and type, by which the model reads other images and writes samples."""
    found = {"channels": images.values.shape[-1], "range": images.range, "dtype": images.number_type}
    return config.filled({f"dataset.{name}": value for name, value in found.items()})
