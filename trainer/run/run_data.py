"""A run's training and held-out examples, with their classes and conditions."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from trainer.config.run import Config
from trainer.data.batches import Examples
from trainer.data.classes import balancing_repeats, members
from trainer.data.entries import content_id
from trainer.data.held_out import held_out_options
from trainer.data.image_list import ImageList, write_list
from trainer.data.image_set import ImageSet
from trainer.data.patches import Neighbours
from trainer.data.repeats import repeats_by_label
from trainer.data.selection import Part, Selection, fingerprint_of, select
from trainer.errors import UserError
from trainer.evaluation.class_risk import ClassRisk
from trainer.ranks import Ranks
from trainer.run.conditions import (
    Conditions,
    cells_file,
    cells_of,
    pairs_file,
    read_cells,
    report_edits,
    require_columns,
    write_cells,
)
from trainer.run.origins import origins, prepared, with_values_of
from trainer.run.pair_sets import chosen_pairs, recalled_pairs
from trainer.run.recall import recall
from trainer.storage.saved_model import Pins


@dataclass(frozen=True)
class RunData:
    images: ImageSet
    held_images: ImageSet
    selection: Selection
    fingerprint: str
    """Of the training files and labels with which the run began, even if some have been lost since."""
    is_balanced: bool = False
    neighbours: Neighbours | None = None
    """Of the training patches, if the images are cut."""
    train_conditions: Conditions = field(default_factory=Conditions)
    held_conditions: Conditions = field(default_factory=Conditions)

    @classmethod
    def chosen(cls, ranks: Ranks, config: Config, requires_columns: bool = True) -> "RunData":
        """The images of a new run."""
        images = held_images = prepared(ranks, config.data, config.image_size, config.dataset)
        if requires_columns:
            require_columns(config, images)
        if origin := origins(with_values_of(images, config)).get("held_out"):
            origin = replace(origin, options=ranks.from_main(partial(held_out_options, origin, images)))
            held_images = prepared(ranks, origin.source, origin.size, origin.options)
        pairs = chosen_pairs(ranks, config, images, held_images, origin) if config.condition.image else []
        usable = (pairs[0][1] >= 0, pairs[1][1] >= 0) if pairs else None
        count = config.held_out if isinstance(config.held_out, int) else None
        selection = ranks.from_main(lambda: select(images, held_images, count, usable))
        train, parts = selection.train, [selection.train.rows, selection.held_out.rows]
        told = [
            Conditions(cells_of(config, each, rows)) for each, rows in zip((images, held_images), parts, strict=True)
        ]
        for place, (each, rows) in enumerate(pairs):
            told[place] = replace(told[place], pairs=each, pair_rows=rows[parts[place]])
        data = cls(
            images,
            held_images,
            selection,
            fingerprint_of(images.ids[train.rows], train.labels),
            config.dataset.balance,
            None,
            *told,
        )
        return data.with_neighbours([*images.names(train.rows)]) if config.dataset.fit == "patches" else data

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
        cells = read_cells(config, cells_file(file), len(listed))
        ids, labels, is_held_out = (listed.entries[name] for name in ("id", "label", "is_held_out"))
        in_own_source = is_held_out & ("held_out" in sources)
        sets, rows, was_whole = {}, np.full(len(listed), -1), not config.condition.image
        for name, origin in sources.items():
            origin = replace(origin, commit=pins.get(name, {}).get("commit"), is_required=name in required)
            share = in_own_source if name == "held_out" else ~in_own_source
            sets[name], rows[share] = recall(ranks, listed[share], origin, same_set, was_whole)
        if (images := sets["data"]) is None:
            raise UserError(f"{file}, the list of the run's images, is empty")
        pairs = (
            recalled_pairs(ranks, config, file, pins, "pairs" in required, same_set) if config.condition.image else []
        )
        is_there = (rows >= 0) & (pairs[0][1] >= 0 if pairs else True)
        uses = [~is_held_out & is_there, is_held_out & is_there]
        selection = Selection(listed.classes, *(Part(rows[use], labels[use]) for use in uses))
        told = [Conditions({name: column[use] for name, column in cells.items()}) for use in uses]
        for place, (each, pair_rows) in enumerate(pairs):
            told[place] = replace(told[place], pairs=each, pair_rows=pair_rows[uses[place]])
        ranks.from_main(partial(report_edits, config, told[0].cells, images, selection.train.rows))
        fingerprint = fingerprint_of(ids[~is_held_out], labels[~is_held_out])
        data = cls(images, sets.get("held_out") or images, selection, fingerprint, config.dataset.balance, None, *told)
        # By the list's names, since a patch may have been found by its pixels.
        return data.with_neighbours(listed[uses[0]].names()) if config.dataset.fit == "patches" else data

    def with_neighbours(self, names: list[str]) -> "RunData":
        """`names` are those of the training patches."""
        size, told = self.images.values.shape[1:3], self.train_conditions
        if told.pairs is not None:
            told = replace(told, pair_neighbours=Neighbours.of(names, told.pair_rows, size))
        return replace(self, neighbours=Neighbours.of(names, self.selection.train.rows, size), train_conditions=told)

    def write_lists(self, file: Path) -> None:
        """All that `recalled` reads."""
        write_list(file, self.selection, self.images, self.held_images)
        train, held = self.train_conditions, self.held_conditions
        if train.cells:
            write_cells(cells_file(file), [train.cells, held.cells])
        if train.pairs is not None and held.pairs is not None:
            parts = (Part(each.pair_rows, np.full(len(each.pair_rows), -1)) for each in (train, held))
            write_list(pairs_file(file), Selection((), *parts), train.pairs, held.pairs)

    @cached_property
    def held_out_fingerprint(self) -> str:
        """Of the held-out pixels and labels in use. Held-out errors compare only while it stays the same."""
        held = self.held_out
        return fingerprint_of(
            np.array([content_id(held.array[row].tobytes()) for row in held.rows], "<u8"), held.labels
        )

    @cached_property
    def listed_train(self) -> Examples:
        """Each training file once."""
        return self.train_conditions.added_to(replace(self.selection.train.of(self.images), neighbours=self.neighbours))

    @cached_property
    def showings(self) -> np.ndarray:
        """How often an epoch shows each of `listed_train`."""
        return balancing_repeats(self.listed_train.labels, len(self.selection.classes) if self.is_balanced else 0)

    @cached_property
    def epoch(self) -> np.ndarray:
        """Indices into `listed_train`: all of it in order, and then the repeats that balance the classes."""
        once = np.arange(len(self.listed_train))
        return np.concatenate([once, np.repeat(once, self.showings - 1)])

    @cached_property
    def train(self) -> Examples:
        """What an epoch shows."""
        return self.listed_train.subset(self.epoch)

    @cached_property
    def held_out(self) -> Examples:
        return self.held_conditions.added_to(self.selection.held_out.of(self.held_images))

    @cached_property
    def distinct_train(self) -> Examples:
        _, first = np.unique(self.images.looks[self.listed_train.rows], return_index=True)
        return self.listed_train.subset(first)

    def cases(self, config: Config) -> Examples | None:
        """The examples whose conditions samples get while the model is measured.

        An input image is a held-out one, since the model could simply recall a training image.
        """
        if config.condition.takes_image:
            return self.held_out if len(self.held_out) else self.listed_train
        return self.distinct_train if config.condition.cell_columns else None

    @cached_property
    def class_counts(self) -> dict[str, int]:
        """Of different training images."""
        classes, train = self.selection.classes, self.listed_train
        looks, groups = self.images.looks[train.rows], members(train.labels)
        return {name: len(np.unique(looks[groups.get(label, [])])) for label, name in enumerate(classes)}

    @cached_property
    def repeats_by_label(self) -> dict[int, int]:
        return repeats_by_label(self.images.looks[self.listed_train.rows], self.listed_train.labels, self.showings)

    @property
    def repeats(self) -> int:
        return max(self.repeats_by_label.values())

    @cached_property
    def risk(self) -> ClassRisk:
        """Of the classes that samples are drawn from."""
        sizes = {label: size for label, size in enumerate(self.class_counts.values()) if size}
        if not sizes:
            return ClassRisk({-1: len(self.distinct_train)}, {-1: self.repeats})
        return ClassRisk(sizes, {label: self.repeats_by_label[label] for label in sizes})
