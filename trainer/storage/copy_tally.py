"""A count of near-copies among some samples, and what it does and does not show."""

import math
from dataclasses import dataclass
from typing import Any

COPY_LIMIT = 0.02
PROVING_SAMPLES = 192
"""With no copy among so many, the rate is shown to be under the limit."""
CONFIDENCE_Z = 1.96


def percent(share: float) -> str:
    if share < COPY_LIMIT <= round(share, 3):  # or it would read as the limit itself
        return f"{share:.2%}"
    return f"{share:.1%}" if 0 < share < 0.095 else f"{share:.0%}"


@dataclass(frozen=True)
class Tally:
    copies: int
    samples: int
    allowance: float = 0.0
    """The rate that even a perfect model would have, where a large data set is that repetitive."""
    required: int = 0
    """The samples that a check owes a class which has been seen often enough to be memorised; else 0."""
    false_alarms: int = 0
    real_images: int = 0
    """So many of so many real images count as copies too. Both are 0 where that was not measured."""

    @property
    def rate(self) -> float:
        return self.copies / self.samples

    @property
    def excess(self) -> float:
        return self.rate - self.allowance

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% score interval."""
        spread = CONFIDENCE_Z**2 / self.samples
        reach = math.sqrt(spread * self.rate * (1 - self.rate) + spread**2 / 4)
        low, high = ((self.rate + spread / 2 + side) / (1 + spread) for side in (-reach, reach))
        return low if self.copies else 0.0, min(1.0, high)

    @property
    def is_proven(self) -> bool:
        """To be under the limit."""
        return self.interval[1] < COPY_LIMIT + self.allowance

    @property
    def is_suspect(self) -> bool:
        """Among many classes, some will have one copy by chance."""
        return self.copies >= 2 and self.excess > COPY_LIMIT / 2 and self.interval[0] > self.allowance

    @property
    def is_copying(self) -> bool:
        """Whether to name this class. A few samples must be beyond doubt."""
        if self.samples >= PROVING_SAMPLES:
            return self.is_suspect and self.excess >= COPY_LIMIT
        return self.copies >= 3 and self.interval[0] >= COPY_LIMIT + self.allowance

    @property
    def passes(self) -> bool:
        """Whether a class is as good as its samples can tell."""
        if self.samples < self.required or self.is_copying:
            return False
        if self.samples >= PROVING_SAMPLES:
            return self.is_proven or bool(self.allowance) or not self.required
        return not self.is_suspect

    @property
    def weight(self) -> tuple[bool, int]:
        """Of two counts, one that found copying stands, and else the one of more samples."""
        return self.is_copying, self.samples

    @property
    def finding(self) -> str:
        if self.is_copying:
            return "copies"
        return f"under {COPY_LIMIT:.0%}" if self.interval[1] < COPY_LIMIT else "cannot tell"

    def figures(self) -> dict[str, Any]:
        """As `imago evaluate --json` gives them."""
        return {
            "copy_rate": self.rate,
            "copies": self.copies,
            "copy_samples": self.samples,
            "copy_interval": list(self.interval),
            "copy_allowance": self.allowance,
            "unseen_copy_rate": self.false_alarms / self.real_images if self.real_images else None,
            "unseen_copies": self.false_alarms,
            "unseen_images": self.real_images,
        }

    @classmethod
    def from_figures(cls, figures: dict[str, Any]) -> "Tally":
        own = figures["copies"], figures["copy_samples"], figures["copy_allowance"]
        return cls(*own, 0, figures["unseen_copies"], figures["unseen_images"])

    @property
    def count(self) -> str:
        return f"{self.copies:,} of {self.samples:,}"

    @property
    def range(self) -> str:
        return " to ".join(map(percent, self.interval))

    @property
    def real_count(self) -> str:
        return f"{self.false_alarms:,} of {self.real_images:,}" if self.real_images else "not measured"

    def __str__(self) -> str:
        return f"{self.count} samples (95% interval {self.range})"
