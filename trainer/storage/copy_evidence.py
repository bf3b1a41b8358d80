"""All that is known of one checkpoint's copying, from training's checks and from `imago evaluate`."""

from dataclasses import dataclass

from trainer.storage.copy_counts import CopyCounts
from trainer.storage.copy_history import CopyHistory, copying_classes
from trainer.storage.copy_tally import COPY_LIMIT, Tally
from trainer.storage.run_folder import Row
from trainer.storage.saved_model import SavedModel


def scores_of(model: SavedModel) -> list[Row]:
    """What `imago evaluate` has found of this checkpoint."""
    return [score for score in model.run.scores() if score["step"] == model.step] if model.run else []


def own_scores(model: SavedModel) -> list[Row]:
    """Those whose samples were drawn as it draws them now."""
    sampling = model.config.sampling.model_dump(exclude_none=True)
    return [score for score in scores_of(model) if score["sampling"] == sampling]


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
    def of(cls, model: SavedModel, with_other_options: bool = False) -> "CopyEvidence":
        """`with_other_options` adds the copies that other sampling options than the model's have brought out."""
        history, own, counts = history_of(model), own_scores(model), CopyCounts()
        for score in scores_of(model) if with_other_options else own:
            counts.add_score(score, is_current=score in own)
        evaluated = counts.pooled
        if history and (record := history.records.get(model.step)):
            is_current = record.sampling == history.sampling
            if is_current or with_other_options:
                counts.add_check(record, is_current)
        pooled, by_class = counts.pooled, counts.by_class
        is_evaluated = pooled is not None and pooled is evaluated
        is_proven = all(each and each.interval[1] < COPY_LIMIT for each in (pooled, *map(by_class.get, model.classes)))
        return cls(pooled, by_class, is_evaluated, is_proven, bool(history and history.is_cleared(model.step)))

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
