"""What a run has measured of its copying, and which of its checkpoints that speaks for."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field

from trainer.config.model import SamplingConfig
from trainer.storage.copy_tally import COPY_LIMIT as COPY_LIMIT
from trainer.storage.copy_tally import PROVING_SAMPLES, Tally, percent
from trainer.storage.run_folder import Row, RunFolder
from trainer.storage.safe_steps import stored_safe_steps
from trainer.text import counted, listed

CLASSES_NAMED = 3


def sampling_name(options: SamplingConfig) -> str:
    """An option that is not in use is left out, so that the name is that of the formats before it."""
    is_unused = {"autoguidance": options.autoguidance == 1, "ema_length": options.ema_length is None}
    return " ".join(str(value) for name, value in options if not is_unused.get(name))


@dataclass(frozen=True)
class CopyRecord:
    step: int
    copy_rate: float
    copy_samples: int | None = None
    """Format 1 recorded only the rate, of a few rough samples."""
    copy_allowance: float = 0.0
    """The rate that even a perfect model would have, where a large data set is that repetitive."""
    novelty: float = 1.0
    sampling: str | None = None
    copy_classes: dict[str, Tally] = field(default_factory=dict)
    """By name. Formats 1 to 4 pooled all classes."""
    copy_classes_at_risk: int = 0
    """How many classes had been seen often enough to be memorised, whether or not they got any samples."""
    copy_false_alarms: int = 0
    copy_real_images: int = 0

    @classmethod
    def of(cls, row: Row) -> "CopyRecord":
        classes = {name: Tally(**figures) for name, figures in row.get("copy_classes", {}).items()}
        figures: Row = {name: row[name] for name in cls.__dataclass_fields__ if name in row} | {"copy_classes": classes}
        return cls(**figures)

    def as_row(self) -> Row:
        unused = () if self.copy_classes else ("copy_classes", "copy_classes_at_risk")
        return {name: value for name, value in asdict(self).items() if name not in unused}

    @property
    def pooled(self) -> Tally:
        """Of format 1, it is one sample's worth, which proves nothing."""
        samples, real = self.copy_samples or 1, (self.copy_false_alarms, self.copy_real_images)
        return Tally(round(self.copy_rate * samples), samples, self.copy_allowance, 0, *real)

    @property
    def excess(self) -> float:
        return self.copy_rate - self.copy_allowance

    @property
    def copying_classes(self) -> dict[str, Tally]:
        return copying_classes(self.copy_classes)

    @property
    def worst_rate(self) -> float:
        return max([self.copy_rate, *(tally.rate for tally in self.copying_classes.values())])

    @property
    def is_over_limit(self) -> bool:
        return self.excess >= COPY_LIMIT or bool(self.copying_classes)

    @property
    def highest_rate(self) -> float:
        return self.pooled.interval[1]

    @property
    def passes(self) -> bool:
        return self.pooled.is_proven and all(tally.passes for tally in self.copy_classes.values())

    @property
    def unproven_classes(self) -> int:
        """Of those at risk, how many are not shown to be under the limit."""
        at_risk = [tally for tally in self.copy_classes.values() if tally.required]
        return self.copy_classes_at_risk - sum(tally.interval[1] < COPY_LIMIT for tally in at_risk)

    def __str__(self) -> str:
        if not self.copy_samples:
            return f"{self.copy_rate:.0%} of a few rough samples were near-copies of a training image"
        if self.copying_classes:
            return f"near-copies of training images were found in {described(self.copying_classes)}"
        text = f"{self.pooled} were near-copies of a training image"
        if self.copy_allowance >= COPY_LIMIT / 4:  # less is one class's, thinned out by the others
            text += f", as are {percent(self.copy_allowance)} of the real images"
        at_risk = {name: tally for name, tally in self.copy_classes.items() if tally.required}
        if 0 < len(at_risk) < len(self.copy_classes) and len(at_risk) <= CLASSES_NAMED:
            text += f". In the classes seen often enough to be memorised: {described(at_risk)}"
        if self.unproven_classes and self.excess < COPY_LIMIT:
            classes = counted(self.unproven_classes, "class")
            text += f". That does not show a rate under {COPY_LIMIT:.0%} for {classes}; `imago evaluate` measures each"
        return text


def copying_classes(tallies: dict[str, Tally]) -> dict[str, Tally]:
    """The worst first."""
    found = [(name, tally) for name, tally in tallies.items() if tally.is_copying]
    return dict(sorted(found, key=lambda pair: -pair[1].interval[0]))


def described(tallies: dict[str, Tally]) -> str:
    return listed([f"class '{name}', {tally}" for name, tally in tallies.items()], CLASSES_NAMED, "; ")


def class_tallies(score: Row) -> dict[str, Tally]:
    """Of a result of `imago evaluate`."""
    return {name: Tally.from_figures(each) for name, each in score.get("by_class", {}).items() if "copies" in each}


def copying_in_scores(run: RunFolder, step: int) -> str | None:
    """What `imago evaluate` has last found at this step, with samples that training's checks had no time for."""
    for score in reversed(run.scores()):
        if score["step"] == step and "copies" in score and score["is_own_sampling"]:
            pooled = Tally.from_figures(score)
            if found := described(copying_classes(class_tallies(score))) or (pooled.is_copying and str(pooled)):
                return f"`imago evaluate` found near-copies of training images at step {step}, in {found}."
    return None


def standing_record(rows: Iterable[Row]) -> CopyRecord | None:
    """The latest. Copying that a check has found stands until another has enough samples to say otherwise."""
    standing = None
    for record in records_of(rows).values():
        is_telling = record.is_over_limit or record.passes or (record.copy_samples or 0) >= PROVING_SAMPLES
        if is_telling or not (standing and standing.is_over_limit and standing.copy_samples):
            standing = record
    return standing


def records_of(rows: Iterable[Row]) -> dict[int, CopyRecord]:
    return {row["step"]: CopyRecord.of(row) for row in rows if "copy_rate" in row}


@dataclass(frozen=True)
class CopyHistory:
    records: dict[int, CopyRecord]
    safe_steps: float
    """Before this step, the run has seen no image often enough to memorise it."""
    sampling: str
    """How samples are drawn now. A record of other samples proves nothing about these."""
    has_classes: bool = False

    @classmethod
    def of(
        cls, run: RunFolder, sampling: SamplingConfig, has_classes: bool = False, rows: Sequence[Row] | None = None
    ) -> "CopyHistory":
        """`rows` are the run's metrics, if the caller has them."""
        rows = run.metrics() if rows is None else rows
        return cls(records_of(rows), stored_safe_steps(run, rows), sampling_name(sampling), has_classes)

    def is_cleared(self, step: int) -> bool:
        """Whether the checkpoint is known to have fewer copies than the limit, in each class."""
        record = self.records.get(step)
        if step < self.safe_steps:
            return not (record and record.worst_rate >= COPY_LIMIT)
        if not record or record.sampling != self.sampling or (self.has_classes and not record.copy_classes):
            return False
        return record.highest_rate < COPY_LIMIT and not (record.unproven_classes or record.copying_classes)

    def is_acceptable(self, step: int) -> bool:
        """Cleared, or as good as can be told: with many classes, repetitive data, other samples or format 1's."""
        record = self.records.get(step)
        if step < self.safe_steps:
            return not (record and record.is_over_limit)
        if record and record.copy_samples:
            return record.passes
        rough = [each for each in self.records.values() if not each.copy_samples]
        if len(rough) == len(self.records) and not any(each.is_over_limit for each in rough):
            return True
        return bool(record) and not any(each.is_over_limit for each in rough if each.step <= step)

    def choice(self, steps: Collection[int]) -> int | None:
        """The newest that is acceptable, or else the one that copied least."""
        if acceptable := [step for step in steps if self.is_acceptable(step)]:
            return max(acceptable)
        measured = [self.records[step] for step in steps if step in self.records]
        least = min(measured, key=lambda record: (record.worst_rate, -record.step), default=None)
        return least.step if least else min(steps, default=None)

    def fallback(self, steps: Collection[int]) -> int | None:
        """The checkpoint to hand out if those that have yet to be measured turn out to copy."""
        return self.choice([step for step in steps if step in self.records or step < self.safe_steps])
