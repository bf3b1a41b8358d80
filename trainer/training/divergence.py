"""Telling that training has gone wrong: gradients that are not finite, or a loss that is finite but has exploded."""

from collections.abc import Iterable
from dataclasses import dataclass

# fp16 skips some steps by design, while its loss scale settles, and a loss can spike and recover. This is beyond both.
MOST_BAD_STEPS = 25
# As multiples of the loss of an untrained network, which is about 1 for every process.
HIGH_LOSS, HOPELESS_LOSS = 3, 100
BRIEF_SPIKE = 4


@dataclass
class LossWatch:
    untrained: float | None = None
    latest: float = 0.0
    high_in_a_row: int = 0

    def add(self, losses: Iterable[float]) -> None:
        for loss in losses:
            self.untrained = self.untrained or max(1.0, loss)
            self.high_in_a_row = self.high_in_a_row + 1 if loss > HIGH_LOSS * self.untrained else 0
            self.latest = loss

    @property
    def is_exploding(self) -> bool:
        return self.high_in_a_row > BRIEF_SPIKE or self.latest > HOPELESS_LOSS * (self.untrained or 1)
