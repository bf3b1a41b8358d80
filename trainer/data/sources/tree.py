"""The one reader of a tree of files, so that a folder, its zip, its tar and its Hub repository give the same."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Contents, Skipped
from trainer.data.formats import ARCHIVE, ARRAY, SHARD
from trainer.data.sources.archives import unpacked
from trainer.data.sources.array_files import ArrayFiles, with_columns
from trainer.data.sources.card import declared
from trainer.data.sources.image_files import read_files
from trainer.data.sources.layout import MOST_ILLUSTRATIONS, is_in_folder
from trainer.data.sources.own_output import without_own_output
from trainer.data.sources.splits import find_split, require_no_split
from trainer.data.sources.survey import FEW_ARRAYS, Survey
from trainer.data.sources.table_files import METADATA
from trainer.data.sources.walk import File, Tree
from trainer.errors import UserError

MOST_NESTING = 3
LOOSE = "a loose image beside the shards or arrays"


def read_tree(tree: Tree, options: DatasetConfig) -> Contents:
    survey, features = Survey(tree, options), {}
    if card := declared(survey.card, options):

        def reason(file: File) -> str | None:
            return f"outside {card.title}" if holds_images(file) and not card.includes(file.name) else None

        # A card that lists only a table says nothing of the images.
        if any(holds_images(file) and not reason(file) for file in tree.files()):
            tree, features = tree.without(reason), card.features
            survey = Survey(tree, options)
            tree.notes.extend(card.notes)
            options = with_split_chosen(options) if card.has_splits else options
    elif options.name:
        tree.notes.append(f"The data declares no configurations, so --dataset.name {options.name} is not used")
    contents = read_surveyed(tree, survey, options, features, MOST_NESTING)
    contents.notes[:0] = tree.notes
    return contents


def holds_images(file: File) -> bool:
    return file.is_image or bool(ARCHIVE.search(file.name) or SHARD.search(file.name) or ARRAY.search(file.name))


def with_split_chosen(options: DatasetConfig) -> DatasetConfig:
    return options.model_copy(update={"split": None})


def read_surveyed(tree: Tree, survey: Survey, options: DatasetConfig, features: dict[str, Any], depth: int) -> Contents:
    """Shards, arrays and archives are the data, unless more images lie beside them than a README would show."""
    if options.layout == "auto" and (rest := without_own_output(tree, survey, options)) is not tree:
        tree, survey = rest, Survey(rest, options)
    if survey.loose <= MOST_ILLUSTRATIONS and survey.shards and not options.table:
        from trainer.data.sources.tables import read_shards

        tree, shards, options = chosen_shards(tree, survey.shards, options)
        require_no_split(options.split, shards[0].name)
        contents, names = read_shards(shards, tree.folder, options, features), {shard.name for shard in shards}
        others = (file for file in tree.walk() if file[0] not in names)
        contents.entries = chain(
            contents.entries, (file if isinstance(file, Skipped) else file.unused() for file in others)
        )
        return contents
    if survey.loose <= MOST_ILLUSTRATIONS and survey.arrays:
        contents = read_arrays(replace(tree, notes=[]), survey.arrays, options)
        if contents.count > survey.loose or not (survey.images or survey.archives):
            return contents
    if survey.loose <= MOST_ILLUSTRATIONS and survey.archives and depth:
        inner, archives, inner_options = chosen_shards(replace(tree, notes=[]), survey.archives, options)
        inner = unpacked(inner, {archive.name for archive in archives})
        found = Survey(inner, options)
        is_numbered = all(re.search(r"(^|\D)0\d*\.tar", archive.name) for archive in archives)
        # An archive beside a few photos is their backup, unless it holds more.
        if found.images > survey.loose or is_numbered or not survey.images:
            tree.notes.extend(inner.notes)
            return read_surveyed(replace(inner, notes=tree.notes), found, inner_options, features, depth - 1)
    return read_files(tree, survey, options)


def read_arrays(tree: Tree, files: list[File], options: DatasetConfig) -> Contents:
    """The array files take the place of the images, so that layouts and tables apply to them too."""
    beside: list[File] = []
    if len(files) <= FEW_ARRAYS:
        tree, files, options = chosen_shards(tree, files, options)
        files, beside = with_columns(files, options)
    columns = {file.name for file in beside}

    def walk() -> Iterator[File | Skipped]:
        for file in tree.without(lambda file: LOOSE if file.is_image else None).walk():
            if file[0] not in columns:
                yield file._replace(is_image=True) if isinstance(file, File) and ARRAY.search(file.name) else file

    survey = Survey(as_images := replace(tree, walk=walk), options)
    inner, without_columns = options, {"image_column": None, "label_column": None}
    if options.table or any(METADATA.search(table.name) for table in survey.tables):
        inner = options.model_copy(update=without_columns)
    elif beside or files[0].name.lower().endswith(".npz"):
        options = options.model_copy(update=without_columns | ({"split": None} if len(files) == 1 else {}))
    contents = read_files(as_images, survey, options, ArrayFiles(inner, len(files) == 1, beside))
    contents.notes[:0] = tree.notes
    return contents


def chosen_shards(tree: Tree, shards: list[File], options: DatasetConfig) -> tuple[Tree, list[File], DatasetConfig]:
    """Fetches the shards of the wanted folder and split, and skips the others unopened."""
    reasons = {}
    if (folder := options.folder) and any(is_in_folder(shard.name, folder) for shard in shards):
        reasons = {
            shard.name: f"outside the folder {folder}" for shard in shards if not is_in_folder(shard.name, folder)
        }
    elif folder and not ARCHIVE.search(shards[0].name):
        raise UserError(f"no data lies in --dataset.folder {folder!r}")
    names = [shard.name for shard in shards if shard.name not in reasons]
    if options.layout == "auto" and (split := find_split(names, options.split, are_shards=True)):
        reasons |= {name: split.reason for name in names if name not in split.names}
        tree.notes.append(split.note)
        options = with_split_chosen(options)
    shards = [shard for shard in shards if shard.name not in reasons]
    tree.fetch(shards)
    return tree.without(lambda file: LOOSE if file.is_image else reasons.get(file.name)), shards, options
