"""All that is known of one checkpoint's copying, from training's checks and from `imago evaluate`."""

from dataclasses import dataclass

from trainer.storage.copy_history import CopyHistory, class_tallies, copying_classes
from trainer.storage.copy_tally import COPY_LIMIT, Tally
from trainer.storage.run_folder import Row
from trainer.storage.saved_model import SavedModel


def own_scores(model: SavedModel) -> list[Row]:
    """What `imago evaluate` has found of this checkpoint, in samples that were drawn as it draws them now."""
    sampling = model.config.sampling.model_dump(exclude_none=True)
    scores = model.run.scores() if model.run else []
    return [score for score in scores if (score["step"], score["sampling"]) == (model.step, sampling)]


def history_of(model: SavedModel) -> CopyHistory | None:
    if not model.run:
        return None
    return CopyHistory.of(model.run, model.untuned or model.config.sampling, bool(model.classes))


@dataclass(frozen=True)
class CopyEvidence:
    """Of two counts, one that found copying stands, and else the one of more samples."""

    pooled: Tally | None
    by_class: dict[str, Tally]
    is_evaluated: bool
    """Whether `pooled` is from `imago evaluate`."""
    is_proven: bool
    """Whether samples show a rate under the limit, in every class."""
    is_cleared_by_training: bool

    @classmethod
    def of(cls, model: SavedModel) -> "CopyEvidence":
        history = history_of(model)
        record = history and history.records.get(model.step)
        scores = [each for each in own_scores(model) if "copies" in each and each["copies_of"] == "the training images"]
        evaluated = [Tally.from_figures(score) for score in scores]
        totals, classes = evaluated, [class_tallies(score) for score in scores]
        if history and record and record.copy_samples and record.sampling == history.sampling:
            totals, classes = [*totals, record.pooled], [*classes, record.copy_classes]
        by_class: dict[str, Tally] = {}
        for name, tally in (pair for tallies in classes for pair in tallies.items()):
            by_class[name] = max(by_class.get(name, tally), tally, key=lambda each: each.weight)
        pooled = max(totals, key=lambda each: each.weight, default=None)
        is_proven = all(each and each.interval[1] < COPY_LIMIT for each in (pooled, *map(by_class.get, model.classes)))
        return cls(pooled, by_class, pooled in evaluated, is_proven, bool(history and history.is_cleared(model.step)))

    @property
    def copying_classes(self) -> list[str]:
        return list(copying_classes(self.by_class))

    @property
    def is_copying(self) -> bool:
        return bool(self.copying_classes or (self.pooled and self.pooled.is_copying))

    @property
    def is_cleared(self) -> bool:
        is_doubtful = self.pooled is not None and self.pooled.rate >= COPY_LIMIT
        return not self.is_copying and (self.is_proven or (self.is_cleared_by_training and not is_doubtful))
