"""Which folders or shards are the split to read."""

import re
from collections.abc import Collection
from typing import NamedTuple

from trainer.errors import UserError
from trainer.text import listed

SPLITS = {
    **dict.fromkeys(("train", "training", "trainset", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "holdout"), "test"),
    **dict.fromkeys(("pred", "predict", "prediction", "unlabeled", "unlabelled"), "unlabelled"),
}
AS_CLASSES = "--dataset.layout folders"


class Split(NamedTuple):
    title: str
    names: set[str]
    note: str

    @property
    def reason(self) -> str:
        return f"outside the split {self.title}"


def words(name: str) -> list[str]:
    """`seg_train`, `trainA`, `JPEGImages` and `val2017` each hold a word that matters."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)]


def split_word(name: str) -> str:
    return next((word for word in words(name) if word in SPLITS), "")


def kind_of(name: str) -> str:
    return SPLITS.get(split_word(name), "")


def before_split_word(name: str) -> tuple[str, ...]:
    return tuple((found := words(name))[: found.index(split_word(name))])


def choose_split(names: Collection[str], wanted: str | None) -> str:
    """Among names that are known to be those of splits."""
    asked = (wanted or "train").lower()
    alike = [name for name in names if asked in SPLITS and SPLITS.get(name.lower()) == SPLITS[asked]]
    if found := [name for name in names if name.lower() == asked or (wanted is None and len(names) == 1)] or alike:
        return found[0]
    raise UserError(f"there is no split {wanted or 'train'!r}. Give --dataset.split one of: {listed(sorted(names))}")


def require_no_split(wanted: str | None, path: str = "") -> None:
    """`path` leads to all of the data, and may itself be named for the split."""
    if wanted not in (None, "train") and wanted not in (*path.split("/"), *words(path)):
        raise UserError(f"--dataset.split is {wanted!r}, but this data is not laid out in splits")


def split_note(chosen: str, names: Collection[str]) -> str:
    return f"Read as a split layout: using {chosen}, and not {listed(sorted(set(names) - {chosen}))}"


def find_split(names: Collection[str], wanted: str | None, are_shards: bool = False) -> Split | None:
    """None if these are no splits: `train` beside `bus` is a class, and so is `steam train` beside `test tube`."""
    kinds = {name: kind for name in names if (kind := kind_of(name))}
    training = {before_split_word(name) for name, kind in kinds.items() if kind == "train"}
    has_partner = any(kind != "train" and before_split_word(name) in training for name, kind in kinds.items())
    others = len(names) - len(kinds)
    is_asked_for = are_shards and others and wanted in [split_word(name) for name in kinds]
    if not (has_partner or is_asked_for or (not others and len(set(kinds.values())) > 1)):
        return None
    if wanted is None and training and (not has_partner or others > (len(kinds) if are_shards else 0)):
        raise UserError(
            f"{listed(sorted(names), 8)} may be splits or classes. Give --dataset.split train to read only that split, "
            f"or {AS_CLASSES} to take them for classes"
        )
    titles = {name: split_word(name) or name for name in names} if are_shards else {name: name for name in names}
    offered = set(titles.values())
    if wanted in offered and (wanted != "train" or not are_shards):
        chosen = {name for name in names if titles[name] == wanted}
    else:
        asked = SPLITS.get((wanted or "train").lower())
        chosen = {name for name in kinds if kinds[name] == asked} or {choose_split(offered, wanted)}
    title = listed(sorted({titles[name] for name in chosen}))
    return Split(title, chosen, split_note(title, {titles[name] for name in names if name not in chosen}))
