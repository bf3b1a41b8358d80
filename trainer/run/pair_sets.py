"""Opens the images of --condition.image for all ranks: those of a new run, or those on a run's list."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from trainer.config.flags import Options
from trainer.config.run import Config
from trainer.data.image_list import ImageList
from trainer.data.image_set import ImageSet
from trainer.data.recovery import Origin
from trainer.data.sources.columns import IMAGE_FLAG
from trainer.errors import UserError
from trainer.ranks import Ranks
from trainer.run.conditions import (
    pairs_file,
)
from trainer.run.origins import origins, prepared
from trainer.run.pairs import pair_origin, paired_rows, pairing_of, report_spare
from trainer.run.recall import recall
from trainer.storage.saved_model import Pins


def chosen_pairs(
    ranks: Ranks, config: Config, images: ImageSet, held_images: ImageSet, held_origin: Origin | None
) -> list[tuple[ImageSet, np.ndarray]]:
    """For the data and for the held-out source: the set of their pairs, and each image's row in it, or -1."""
    config = config.updated({"condition.pairing": pairing_of(str(config.condition.image), images)})
    origin = pair_origin(config, Origin(config.data, config.image_size, config.dataset))
    try:
        pairs = held_pairs = prepared(ranks, origin.source, origin.size, origin.options)
    except UserError as error:
        if config.condition.pairing == "cell":
            remedy = "If the inputs are another kind of image than the data, give their folder as --condition.image"
            raise UserError(f"{remedy}. Read together, {error}") from None
        if config.condition.pairing != "column":
            raise
        reason = str(error).replace(IMAGE_FLAG, "--condition.image")
        raise UserError(f"--condition.image {config.condition.image} is no folder, and as a column: {reason}") from None
    rows = held_rows = ranks.from_main(partial(paired_rows, config, images, pairs))
    if held_origin:
        origin = pair_origin(with_pairs_of(images, pairs, config), held_origin)
        is_shared = config.condition.pairing == "name"
        held_pairs = pairs if is_shared else prepared(ranks, origin.source, origin.size, origin.options)
        held_rows = ranks.from_main(partial(paired_rows, config, held_images, held_pairs, rows if is_shared else None))
    ranks.from_main(partial(report_spare, config, pairs, np.append(rows, held_rows)))
    return [(pairs, rows), (held_pairs, held_rows)]


def recalled_pairs(
    ranks: Ranks, config: Config, file: Path, pins: Pins, is_required: bool, same_set: bool
) -> list[tuple[ImageSet | None, np.ndarray]]:
    """The same for the two parts of a run's list, with a row for every image on it."""
    read: list[ImageList] = []
    ranks.each(lambda: read.append(ImageList.read(pairs_file(file))))
    listed, sources, found = read[0], origins(config), []
    is_apart = "held_out" in sources and config.condition.pairing != "name"
    in_own_source, rows = listed.entries["is_held_out"] & is_apart, np.full(len(listed), -1)
    shares = {"data": ~in_own_source} | ({"held_out": in_own_source} if is_apart else {})
    for name, share in shares.items():
        commit = pins.get("pairs" if config.condition.pairing == "name" else name, {}).get("commit")
        origin = replace(pair_origin(config, sources[name]), commit=commit, is_required=is_required)
        pairs, rows[share] = recall(ranks, listed[share], origin, same_set, reports_others=False)
        found.append((pairs, rows))
    return [found[0], found[-1]]


def with_pairs_of(images: ImageSet, pairs: ImageSet, config: Config) -> Config:
    found: Options = {"channels": pairs.values.shape[-1], "range": pairs.range, "dtype": pairs.number_type or "uint8"}
    found["pairing"] = pairing_of(str(config.condition.image), images)
    return config.updated({f"condition.{name}": value for name, value in found.items()})
