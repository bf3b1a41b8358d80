"""What the names of folders say about splits and classes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from trainer.config.dataset import DatasetConfig
from trainer.data.entries import Skipped
from trainer.errors import UserError
from trainer.text import listed

TRAINING = {"train", "training"}
SPLITS = TRAINING | {"val", "valid", "validation", "dev", "eval", "test", "testing"}


def is_split_layout(names: Collection[str]) -> bool:
    """A class called `train` beside `bus` is a class."""
    lowered = {name.lower() for name in names}
    return lowered <= SPLITS and bool(lowered & TRAINING) and bool(lowered - TRAINING)


def choose_split(names: Collection[str], wanted: str | None) -> str:
    acceptable = TRAINING if wanted in (None, "train") else {str(wanted).lower()}
    for name in names:
        if name.lower() in acceptable or (wanted is None and len(names) == 1):
            return name
    raise UserError(f"there is no split {wanted or 'train'!r}. Give --dataset.split one of: {listed(sorted(names))}")


def require_no_split(wanted: str | None) -> None:
    if wanted not in (None, "train"):
        raise UserError(f"--dataset.split is {wanted!r}, but this data is not laid out in splits")


def split_note(chosen: str, names: Collection[str]) -> str:
    return f"Read as a split layout: using {chosen}, and not {listed(sorted(set(names) - {chosen}))}"


def in_other_split(name: str, chosen: str) -> Skipped:
    return Skipped(name, f"outside the split {chosen}")


def shard_split(names: Sequence[str], wanted: str | None) -> tuple[str, set[str], list[str]]:
    """The split to read, its shards and notes, from paths like `data/train-00000-of-00002.parquet` or `val/0.tar`."""
    splits = {name: next((word for word in re.findall("[a-z]+", name.lower()) if word in SPLITS), "") for name in names}
    found = set(splits.values())
    named = found - {""}
    if not (is_split_layout(named) or (wanted in named and len(found) > 1)):
        require_no_split(None if found == {wanted} else wanted)
        return "", set(names), []
    chosen = choose_split(named, wanted)
    note = split_note(chosen, {split or "the shards that name no split" for split in found})
    return chosen, {name for name in names if splits[name] == chosen}, [note]


def folder_of(name: str) -> str:
    """With its final slash; empty at the top."""
    return name[: name.rfind("/") + 1]


class Layout:
    """Folders that wrap everything are passed over. Next may come splits. The level after that names the classes."""

    def __init__(self, images_by_folder: Counter[str], options: DatasetConfig) -> None:
        self.folders = images_by_folder
        self.notes: list[str] = []
        self.split = self.root = ""
        self.descend()
        if is_split_layout(names := self.children()):
            self.split = choose_split(names, options.split)
            self.notes.append(split_note(self.split, names))
            self.root += f"{self.split}/"
            self.descend()
        else:
            require_no_split(None if options.split in self.root.split("/") else options.split)
        self.count = sum(count for folder, count in self.folders.items() if folder.startswith(self.root))
        self.has_classes = options.labels and len(self.children() - {""}) > 1
        # Folders such as old/ and edits/ among loose photos are no classes, and every sample would come from them.
        if self.has_classes and 2 * self.folders[self.root] > self.count:
            self.has_classes = False
            self.notes.append("Most images are in no subfolder, so the subfolders are not taken for classes")

    def child(self, name: str) -> str:
        return folder_of(name)[len(self.root) :].partition("/")[0]

    def children(self) -> set[str]:
        """The subfolders of the root that hold images; the empty name stands for the root itself."""
        return {self.child(folder) for folder in self.folders if folder.startswith(self.root)}

    def descend(self) -> None:
        while len(names := self.children()) == 1 and (only := names.pop()):
            self.root += f"{only}/"

    def includes(self, name: str) -> bool:
        return name.startswith(self.root)

    def label(self, name: str) -> str | None:
        return (self.has_classes and self.child(name)) or None
