"""The losses since the last log line. A checkpoint holds them, so that a resumed run logs the same means."""

import statistics
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trainer.ranks import Ranks


@dataclass
class LossWindow:
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    on_device: list[Tensor] = field(default_factory=list)

    def add(self, loss: Tensor, norm: float) -> None:
        self.on_device.append(loss)
        self.norms.append(norm)

    def collect(self, ranks: Ranks) -> list[float]:
        """Reads the waiting losses in one go, and returns each one's mean over the ranks. All ranks must call it."""
        if not self.on_device:
            return []
        by_rank = ranks.gathered(torch.stack(self.on_device).tolist())
        means = [statistics.fmean(losses) for losses in zip(*by_rank, strict=True)]
        self.losses += means
        self.on_device = []
        return means
