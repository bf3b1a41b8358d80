"""The configurations and splits that a data set's README declares, on the Hub or in a copy of its repository."""

import posixpath
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import reading
from trainer.data.sources.splits import choose_split, split_note
from trainer.data.sources.walk import File, folder_of
from trainer.errors import UserError
from trainer.text import listed


class Declared(NamedTuple):
    includes: Callable[[str], Any]
    """Whether a path is among the files to read."""
    title: str
    has_splits: bool
    notes: list[str]
    features: dict[str, Any]


def declared(card: File | None, options: DatasetConfig) -> Declared | None:
    with reading("README.md"):
        text = card.read().decode("utf-8-sig", "replace") if card else ""
    if not (card and text.lstrip().startswith("---") and re.search("^(configs|dataset_info):", text, re.MULTILINE)):
        return None
    from datasets.data_files import sanitize_patterns
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from fsspec.utils import glob_translate
    from huggingface_hub import DatasetCard

    with reading(f"the header of {card.name}", Exception):  # it is anyone's YAML
        header = DatasetCard(text).data
        configs, infos = MetadataConfigs.from_dataset_card_data(header), DatasetInfosDict.from_dataset_card_data(header)
        name = options.name or configs.get_default_config_name() or ("" if configs else "default")
    if not name and options.layout == "folders":
        return None
    if configs and name not in configs:
        raise UserError(f"the data has several configurations. Give --dataset.name one of: {listed(configs)}")
    config = configs.get(name, {})
    splits = sanitize_patterns(config.get("data_files") or "**")
    has_splits, notes, title = list(splits) != ["train"] and options.layout == "auto", [], f"the configuration {name}"
    if has_splits:
        split = choose_split(splits, options.split)
        notes, title = [split_note(split, splits)] if len(splits) > 1 else [], f"the split {split}"
        splits = {split: splits[split]}
    base = posixpath.join(folder_of(card.name), config.get("data_dir") or "")
    paths = [posixpath.normpath(posixpath.join(base, path)) for each in splits.values() for path in each]
    pattern = re.compile("|".join(glob_translate(path + below) for path in paths for below in ("", "/**")))
    return Declared(pattern.match, title, has_splits, notes, (name in infos and infos[name].features) or {})
