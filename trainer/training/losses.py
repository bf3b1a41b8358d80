"""The recent losses: their means for the log, and whether training has diverged."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from trainer.errors import DivergedError
from trainer.ranks import Ranks

# fp16 skips some steps by design, while its loss scale settles, and a loss can spike and recover. This is beyond both.
MOST_BAD_STEPS, BRIEF_SPIKE = 25, 4
# As multiples of the loss of an untrained network, which is about 1 for every process.
RECOVERED_LOSS, HIGH_LOSS, HOPELESS_LOSS = 0.95, 3, 100
RECENT_STEPS = 10
MOST_UNREAD_STEPS = 100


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
    most_high_in_a_row: int = 0
    recent: float = 0.0
    """A running mean of the loss, as a share of the untrained one."""

    def __post_init__(self) -> None:
        self.unread: dict[int, tuple[Sequence[str], Tensor]] = {}

    @classmethod
    def of(cls, counters: dict[str, Any]) -> "Losses":
        if "gradient_norms" not in counters:
            return cls(**counters["losses"])
        window = {"loss": counters["losses"], "grad_norm": counters["gradient_norms"]}  # format 1
        return cls(window, counters["skipped"], counters["skipped_in_a_row"])

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    def add(self, step: int, figures: Sequence[tuple[str, Tensor]]) -> None:
        """They stay on the device, in a tensor of their own, since a CUDA graph writes over its results."""
        names, values = zip(*figures, strict=True)
        self.unread[step] = names, torch.stack(values)

    def read(self, ranks: Ranks, watched: str) -> None:
        """Waits for the device, and goes through the steps since the last time. All ranks must call it.

        `watched` names the plain denoising loss. Of any other, we cannot tell how high it should be.
        """
        unread, self.unread = self.unread, {}
        if not unread:
            return
        fetched = iter(torch.cat([values for _, values in unread.values()]).tolist())
        mine = [[(name, next(fetched)) for name in names] for names, _ in unread.values()]
        for step, *by_rank in zip(unread, *ranks.gathered(mine), strict=True):
            figures = defaultdict(list)  # an objective may return a loss for some batches only
            for name, value in chain(*by_rank):
                figures[name].append(value)
            self.count({name: sum(values) / len(values) for name, values in figures.items()}, watched)
            self.check(step)

    def count(self, figures: dict[str, float], watched: str) -> None:
        if not math.isfinite(figures["grad_norm"]):
            self.skipped += 1
            self.skipped_in_a_row += 1
            return
        self.skipped_in_a_row = 0
        for name, value in figures.items():
            self.window.setdefault(name, []).append(value)
        if (loss := figures.get(watched)) is not None:
            self.untrained = self.untrained or max(1.0, loss)
            self.high_in_a_row = self.high_in_a_row + 1 if loss > HIGH_LOSS * self.untrained else 0
            self.most_high_in_a_row = max(self.most_high_in_a_row, self.high_in_a_row)
            self.latest, self.highest = loss, max(self.highest, loss)
            self.recent += (min(loss / self.untrained, HIGH_LOSS) - self.recent) / RECENT_STEPS

    def means(self) -> dict[str, float]:
        return {name: statistics.fmean(values) for name, values in self.window.items() if values}

    @property
    def is_exploding(self) -> bool:
        return self.high_in_a_row > BRIEF_SPIKE or self.latest > HOPELESS_LOSS * (self.untrained or 1)

    @property
    def has_exploded(self) -> bool:
        return self.most_high_in_a_row > BRIEF_SPIKE or self.highest > HOPELESS_LOSS * (self.untrained or 1)

    def check(self, step: int, is_last: bool = False, may_skip: bool = False) -> None:
        """At the last step, there is no time left to recover."""
        skipped, high = self.skipped_in_a_row, self.high_in_a_row
        if skipped >= MOST_BAD_STEPS or (is_last and skipped > 1 and not may_skip):
            fault = f"no gradient has been finite from step {step - skipped + 1} to step {step}"
        elif high >= MOST_BAD_STEPS or (is_last and self.is_exploding):
            fault = f"the loss has exploded to {self.latest:.3g} in the {high} steps up to step {step}"
        elif is_last and self.has_exploded and self.recent > RECOVERED_LOSS:
            fault = f"the loss exploded to {self.highest:.3g}, and is now no lower than an untrained network's"
        else:
            return
        raise DivergedError(f"training diverged: {fault}")
