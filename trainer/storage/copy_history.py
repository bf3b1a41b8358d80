"""What a run has measured of its copying, and which of its checkpoints that speaks for."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from trainer.config.pacing import FULL_SAMPLES
from trainer.storage.run_folder import Row

COPY_LIMIT = 0.02
LEAST_NOVELTY = 0.95
"""Novelty falls below this shortly before the first copies appear."""
ONE_SIDED_95 = 1.645


@dataclass(frozen=True)
class CopyRecord:
    step: int
    copy_rate: float
    copy_samples: int | None = None
    """Format 1 recorded only the rate, of a few rough samples."""
    unseen_copy_rate: float = 0.0
    novelty: float = 1.0

    @classmethod
    def of(cls, row: Row) -> "CopyRecord":
        return cls(**{name: row[name] for name in cls.__dataclass_fields__ if name in row})

    @property
    def limit(self) -> float:
        """Higher only for data so repetitive that a perfect model would reach the usual limit."""
        return max(COPY_LIMIT, self.unseen_copy_rate + min(self.unseen_copy_rate, COPY_LIMIT))

    @property
    def has_copies(self) -> bool:
        return self.copy_rate > self.unseen_copy_rate + COPY_LIMIT / 2

    @property
    def shows_memorising(self) -> bool:
        return self.has_copies or self.novelty < LEAST_NOVELTY

    @property
    def is_over_limit(self) -> bool:
        return self.copy_rate >= self.limit

    @property
    def is_proven(self) -> bool:
        """Whether the upper end of Wilson's score interval is under the limit."""
        if not self.copy_samples:
            return False
        rate, spread = self.copy_rate, ONE_SIDED_95**2 / self.copy_samples
        return (rate + spread / 2 + math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)) / (1 + spread) < self.limit

    def __str__(self) -> str:
        if not self.copy_samples:
            return f"{self.copy_rate:.0%} of a few rough samples were near-copies of a training image"
        found = round(self.copy_rate * self.copy_samples)
        text = f"{found} of {self.copy_samples} samples ({self.copy_rate:.1%}) were near-copies of a training image"
        return text + (f", as were {self.unseen_copy_rate:.1%} of other real images" if self.unseen_copy_rate else "")


@dataclass(frozen=True)
class CopyHistory:
    records: dict[int, CopyRecord]

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "CopyHistory":
        return cls({row["step"]: CopyRecord.of(row) for row in rows if "copy_rate" in row})

    @cached_property
    def suspect_from(self) -> int | None:
        """The first step that showed memorising. Novelty alone counts only if it rests on enough samples."""
        for step, record in self.records.items():
            if record.is_over_limit or (record.shows_memorising and (record.copy_samples or 0) >= FULL_SAMPLES):
                return step
        return None

    def is_cleared(self, step: int) -> bool:
        """By its own samples, or by lying no later than a measurement from before the run began to memorise."""
        if self.suspect_from is None or (step in self.records and self.records[step].is_proven):
            return True
        earlier = (record for record in self.records.values() if step <= record.step < self.suspect_from)
        return any(not record.shows_memorising for record in earlier)

    def fallback(self, steps: Collection[int]) -> int | None:
        """The checkpoint to hand out if those that follow it turn out to copy."""
        if self.suspect_from is not None:
            return self.choice(steps)
        quiet = [step for step, record in self.records.items() if not record.shows_memorising]
        return max((step for step in steps if step <= max(quiet, default=0)), default=None)

    def choice(self, steps: Collection[int]) -> int | None:
        """The newest that is cleared, or else the one that copied least."""
        if cleared := [step for step in steps if self.is_cleared(step)]:
            return max(cleared)
        measured = [self.records[step] for step in steps if step in self.records]
        least = min(measured, key=lambda record: (record.copy_rate, -record.step), default=None)
        return least.step if least else min(steps, default=None)
