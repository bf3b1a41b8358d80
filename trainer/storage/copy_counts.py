"""Several counts of one checkpoint's copies, from training's check and from `imago evaluate`, made into one."""

from dataclasses import dataclass, field

from trainer.storage.copy_history import CopyRecord, class_tallies
from trainer.storage.copy_tally import Tally
from trainer.storage.run_folder import Row


@dataclass
class CopyCounts:
    """Copies stand however they were found, since whoever has the model can draw in that way too.

    A count without them must be of the model's current sampling options, and against its training images.
    """

    pooled: Tally | None = None
    by_class: dict[str, Tally] = field(default_factory=dict)

    def add_check(self, record: CopyRecord, is_current: bool = True) -> None:
        if record.copy_samples:
            self.add(record.pooled, record.copy_classes, can_clear=is_current)

    def add_score(self, score: Row, is_current: bool) -> None:
        if "copies" in score:
            can_clear = is_current and score["copies_of"] == "the training images"
            self.add(Tally.from_figures(score), class_tallies(score), can_clear)

    def add(self, pooled: Tally, by_class: dict[str, Tally], can_clear: bool) -> None:
        if can_clear or pooled.is_copying:
            self.pooled = weightier(self.pooled, pooled)
        for name, tally in by_class.items():
            if can_clear or tally.is_copying:
                self.by_class[name] = weightier(self.by_class.get(name), tally)


def weightier(known: Tally | None, new: Tally) -> Tally:
    return known if known and known.weight >= new.weight else new
