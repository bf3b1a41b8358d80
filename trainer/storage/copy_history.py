"""What a run has measured of its copying, and which of its checkpoints that speaks for."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from trainer.config.model import SamplingConfig
from trainer.storage.run_folder import Row, RunFolder

COPY_LIMIT = 0.02
SAFE_PASSES = 64
"""Over an image. In the runs of docs/copying.md, reaching the limit took over twice as many."""
CONFIDENCE_Z = 1.96


def sampling_name(options: SamplingConfig) -> str:
    """Without autoguidance, it is the name that format 2 gave."""
    return " ".join(
        map(str, options.model_dump(exclude={"autoguidance"} if options.autoguidance == 1 else None).values())
    )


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

    @classmethod
    def of(cls, row: Row) -> "CopyRecord":
        return cls(**{name: row[name] for name in cls.__dataclass_fields__ if name in row})

    @property
    def excess(self) -> float:
        return self.copy_rate - self.copy_allowance

    @property
    def is_over_limit(self) -> bool:
        return self.excess >= COPY_LIMIT

    @property
    def highest_rate(self) -> float:
        """The upper end of Wilson's 95% score interval."""
        if not self.copy_samples:
            return 1.0
        rate, spread = self.copy_rate, CONFIDENCE_Z**2 / self.copy_samples
        return (rate + spread / 2 + math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)) / (1 + spread)

    @property
    def passes(self) -> bool:
        return self.highest_rate < COPY_LIMIT + self.copy_allowance

    def __str__(self) -> str:
        if not self.copy_samples:
            return f"{self.copy_rate:.0%} of a few rough samples were near-copies of a training image"
        found = round(self.copy_rate * self.copy_samples)
        text = f"{found} of {self.copy_samples} samples ({self.copy_rate:.1%}) were near-copies of a training image"
        return f"{text}, as are {self.copy_allowance:.1%} of the real images" if self.copy_allowance else text


def records_of(rows: Iterable[Row]) -> dict[int, CopyRecord]:
    return {row["step"]: CopyRecord.of(row) for row in rows if "copy_rate" in row}


@dataclass(frozen=True)
class CopyHistory:
    records: dict[int, CopyRecord]
    safe_steps: float
    """Before this step, the run has seen no image often enough to memorise it."""
    sampling: str
    """How samples are drawn now. A record of other samples proves nothing about these."""

    @classmethod
    def of(cls, run: RunFolder, sampling: SamplingConfig) -> "CopyHistory":
        rows = run.metrics()
        by_epochs = next((SAFE_PASSES * row["step"] / row["epoch"] for row in rows if "epoch" in row), 0)  # format 1
        return cls(records_of(rows), run.status().get("safe_steps", by_epochs), sampling_name(sampling))

    def is_cleared(self, step: int) -> bool:
        """Whether the checkpoint is known to have fewer copies than the limit."""
        record = self.records.get(step)
        if step < self.safe_steps:
            return not (record and record.copy_rate >= COPY_LIMIT)
        return bool(record and record.sampling == self.sampling and record.highest_rate < COPY_LIMIT)

    def is_acceptable(self, step: int) -> bool:
        """Cleared, or as good as can be told: by repetitive data, by other samples, or by format 1's rough ones."""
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
        least = min(measured, key=lambda record: (record.copy_rate, -record.step), default=None)
        return least.step if least else min(steps, default=None)

    def fallback(self, steps: Collection[int]) -> int | None:
        """The checkpoint to hand out if those that have yet to be measured turn out to copy."""
        return self.choice([step for step in steps if step in self.records or step < self.safe_steps])
