"""A run's images, prepared once for all ranks."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from trainer.config.dataset import DatasetConfig
from trainer.config.flags import Options
from trainer.config.run import Config
from trainer.data.batches import Examples
from trainer.data.classes import balancing_repeats, members
from trainer.data.entries import content_id
from trainer.data.held_out import held_out_options
from trainer.data.image_list import ImageList, write_list
from trainer.data.image_set import ImageSet
from trainer.data.patches import Neighbours
from trainer.data.prepare import prepare
from trainer.data.recovery import Origin
from trainer.data.selection import Part, Selection, fingerprint_of, select
from trainer.data.sources.columns import IMAGE_FLAG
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
from trainer.run.pairs import pair_origin, paired_rows, pairing_of, report_spare
from trainer.run.recall import recall
from trainer.storage.saved_model import Pins

logger = logging.getLogger(__name__)
SPLIT = "split:"  # and then the split of the data that is held out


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
    """What the options left to the data. A model keeps it, to read other images alike and to give samples back."""
    found = {"channels": images.values.shape[-1], "range": images.range, "dtype": images.number_type}
    return config.filled({f"dataset.{name}": value for name, value in found.items()})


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


def with_pairs_of(images: ImageSet, pairs: ImageSet, config: Config) -> Config:
    found: Options = {"channels": pairs.values.shape[-1], "range": pairs.range, "dtype": pairs.number_type or "uint8"}
    found["pairing"] = pairing_of(str(config.condition.image), images)
    return config.updated({f"condition.{name}": value for name, value in found.items()})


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
    for name, share in (("data", ~in_own_source), ("held_out", in_own_source))[: 1 + is_apart]:
        commit = pins.get("pairs" if config.condition.pairing == "name" else name, {}).get("commit")
        origin = replace(pair_origin(config, sources[name]), commit=commit, is_required=is_required)
        pairs, rows[share] = recall(ranks, listed[share], origin, same_set, reports_others=False)
        found.append((pairs, rows))
    return [found[0], found[-1]]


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
        """Whose conditions samples get while the model is measured. Given a training image, it would only recall it."""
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
        """How often an epoch shows each class's most repeated images, not counting a hundredth of its showings."""
        _, look = np.unique(self.images.looks[self.listed_train.rows], return_inverse=True)
        times = np.bincount(look, self.showings)[look]
        return {
            label: int(np.quantile(times[group], 0.99)) for label, group in members(self.listed_train.labels).items()
        }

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
