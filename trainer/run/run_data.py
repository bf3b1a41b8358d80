"""A run's images, prepared once for all ranks."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from trainer.config.dataset import DatasetConfig
from trainer.config.run import Config
from trainer.data.batches import Examples
from trainer.data.entries import content_id
from trainer.data.image_list import ImageList
from trainer.data.image_set import ImageSet
from trainer.data.prepare import prepare
from trainer.data.recovery import Origin
from trainer.data.selection import Part, Selection, fingerprint_of, select
from trainer.errors import UserError
from trainer.ranks import Ranks
from trainer.run.recall import recall
from trainer.storage.saved_model import Pins

logger = logging.getLogger(__name__)


def prepared(ranks: Ranks, source: str | None, size: tuple[int, int], options: DatasetConfig) -> ImageSet:
    """The main rank prepares. Another node does so too only if it cannot see that cache."""

    def on_main() -> Path:
        images = prepare(source, size, options)
        for line in images.summary():
            logger.info("%s", line)
        if objection := images.objection():
            raise UserError(objection)
        return images.folder

    folder = ranks.from_main(on_main)
    own = ranks.each(lambda: folder if folder.exists() else prepare(source, size, options).folder)
    images = ImageSet.open(own[ranks.index])
    if len(set(ranks.gathered(fingerprint_of(images.ids, images.labels)))) > 1:
        raise UserError(f"the nodes found different images in {images.source}; give them the same, or one IMAGO_CACHE")
    return images


def origins(config: Config) -> dict[str, Origin]:
    """By option: the data, and the held-out images if they have a source of their own."""
    found = {"data": Origin(config.data, config.image_size, config.dataset)}
    if isinstance(config.held_out, str):
        whole = config.dataset.model_copy(update={"name": None, "split": None, "revision": None})
        found["held_out"] = Origin(config.held_out, config.image_size, whole)
    return found


@dataclass(frozen=True)
class RunData:
    images: ImageSet
    held_images: ImageSet
    selection: Selection
    fingerprint: str
    """Of the training files and labels with which the run began, even if some have been lost since."""

    @classmethod
    def chosen(cls, ranks: Ranks, config: Config) -> "RunData":
        """The images of a new run."""
        sets = [prepared(ranks, origin.source, origin.size, origin.options) for origin in origins(config).values()]
        images, held_images, count = sets[0], sets[-1], config.held_out if isinstance(config.held_out, int) else None
        selection = ranks.from_main(lambda: select(images, held_images, count))
        train = selection.train
        return cls(images, held_images, selection, fingerprint_of(images.ids[train.rows], train.labels))

    @classmethod
    def recalled(
        cls,
        ranks: Ranks,
        config: Config,
        file: Path,
        pins: Pins,
        required: Collection[str] = (),
        same_set: bool = False,
    ) -> "RunData":
        """The images on the list of a run that has begun. The `required` sources must be readable; see `recall`."""
        read: list[ImageList] = []
        ranks.each(lambda: read.append(ImageList.read(file)))  # cheaper than sending it to every rank
        listed, sources = read[0], origins(config)
        ids, labels, is_held_out = (listed.entries[name] for name in ("id", "label", "is_held_out"))
        in_own_source = is_held_out & ("held_out" in sources)
        sets, rows = {}, np.full(len(listed), -1)
        for name, origin in sources.items():
            origin = replace(origin, commit=pins.get(name, {}).get("commit"), is_required=name in required)
            share = in_own_source if name == "held_out" else ~in_own_source
            sets[name], rows[share] = recall(ranks, listed[share], origin, same_set)
        if (images := sets["data"]) is None:
            raise UserError(f"{file}, the list of the run's images, is empty")
        parts = (Part(rows[use], labels[use]) for use in (~is_held_out & (rows >= 0), is_held_out & (rows >= 0)))
        fingerprint = fingerprint_of(ids[~is_held_out], labels[~is_held_out])
        return cls(images, sets.get("held_out") or images, Selection(listed.classes, *parts), fingerprint)

    @cached_property
    def held_out_fingerprint(self) -> str:
        """Of the held-out pixels and labels in use. Held-out errors compare only while it stays the same."""
        held = self.held_out
        return fingerprint_of(
            np.array([content_id(held.array[row].tobytes()) for row in held.rows], "<u8"), held.labels
        )

    @cached_property
    def train(self) -> Examples:
        return self.selection.train.of(self.images)

    @cached_property
    def held_out(self) -> Examples:
        return self.selection.held_out.of(self.held_images)

    @cached_property
    def distinct_train(self) -> Examples:
        _, first = np.unique(self.images.looks[self.train.rows], return_index=True)
        return self.train.subset(first)

    @cached_property
    def repeats(self) -> int:
        _, counts = np.unique(self.images.looks[self.train.rows], return_counts=True)
        return int(np.quantile(np.repeat(counts, counts), 0.99))
