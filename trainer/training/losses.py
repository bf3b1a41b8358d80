"""The recent losses: their means for the log, and whether training has diverged."""

import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from trainer.ranks import Ranks

# fp16 skips some steps by design, while its loss scale settles, and a loss can spike and recover. This is beyond both.
MOST_BAD_STEPS, BRIEF_SPIKE = 25, 4
# As multiples of the loss of an untrained network, which is about 1 for every process.
RECOVERED_LOSS, HIGH_LOSS, HOPELESS_LOSS = 0.95, 3, 100
RECENT_STEPS = 10


@dataclass
class Losses:
    """A checkpoint holds all its fields, so that a resumed run logs the same means."""

    window: dict[str, list[float]] = field(default_factory=dict)
    """By name, the figures since the last multiple of --log.every."""
    skipped: int = 0
    skipped_in_a_row: int = 0
    untrained: float | None = None
    latest: float = 0.0
    high_in_a_row: int = 0
    highest: float = 0.0
    recent: float = 0.0
    """A running mean of the loss, as a share of the untrained one."""

    def __post_init__(self) -> None:
        self.unread: dict[str, list[Tensor]] = defaultdict(list)
        self.watched = "loss"

    @classmethod
    def of(cls, counters: dict[str, Any]) -> "Losses":
        if "gradient_norms" not in counters:
            return cls(**counters["losses"])
        window = {"loss": counters["losses"], "grad_norm": counters["gradient_norms"]}  # format 1
        return cls(window, counters["skipped"], counters["skipped_in_a_row"])

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    def add(self, figures: dict[str, Tensor], watched: str) -> None:
        """`watched` names the plain denoising loss. Of any other, we cannot tell how high it should be."""
        self.skipped_in_a_row, self.watched = 0, watched
        for name, value in figures.items():
            self.unread[name].append(value)

    def skip(self) -> None:
        self.skipped += 1
        self.skipped_in_a_row += 1

    def read(self, ranks: Ranks) -> None:
        """Fetches the waiting figures from the device, as means over the ranks. All ranks must call it."""
        if not self.unread:
            return
        by_rank = ranks.gathered({name: torch.stack(values).tolist() for name, values in self.unread.items()})
        self.unread.clear()
        means = {}
        for name in dict.fromkeys(name for figures in by_rank for name in figures):
            # An objective may return a loss for some batches only.
            by_step = zip_longest(*(figures.get(name, []) for figures in by_rank))
            means[name] = [statistics.fmean(each for each in values if each is not None) for values in by_step]
            self.window = self.window | {name: self.window.get(name, []) + means[name]}
        for loss in means.get(self.watched, []):
            self.untrained = self.untrained or max(1.0, loss)
            self.high_in_a_row = self.high_in_a_row + 1 if loss > HIGH_LOSS * self.untrained else 0
            self.latest, self.highest = loss, max(self.highest, loss)
            self.recent += (min(loss / self.untrained, HIGH_LOSS) - self.recent) / RECENT_STEPS

    def means(self) -> dict[str, float]:
        return {name: statistics.fmean(values) for name, values in self.window.items() if values}

    @property
    def is_exploding(self) -> bool:
        return self.high_in_a_row > BRIEF_SPIKE or self.latest > HOPELESS_LOSS * (self.untrained or 1)

    def divergence(self, step: int, is_last: bool, may_skip: bool) -> str | None:
        """What has gone wrong, if anything. At the last step, there is no time left to recover."""
        skipped, high = self.skipped_in_a_row, self.high_in_a_row
        if skipped >= MOST_BAD_STEPS or (is_last and skipped > 1 and not may_skip):
            return f"no gradient has been finite from step {step - skipped + 1} to step {step}"
        if high >= MOST_BAD_STEPS or (is_last and self.is_exploding):
            return f"the loss has exploded to {self.latest:.3g} in the {high} steps up to step {step}"
        if is_last and self.highest > HOPELESS_LOSS * (self.untrained or 1) and self.recent > RECOVERED_LOSS:
            return f"the loss exploded to {self.highest:.3g}, and is now no lower than an untrained network's"
        return None
