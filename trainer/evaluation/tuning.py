"""Choosing sampling options by the samples that they give."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from trainer.config.flags import Options
from trainer.config.model import SamplingConfig
from trainer.storage.copy_history import COPY_LIMIT

MOST_VIVID = 1.15  # strong guidance lowers KID while the pictures turn garish
STANDARD_ERRORS = 2  # of the samples; the real images are taken as given


def vividness(samples: np.ndarray, real: np.ndarray) -> tuple[float, float]:
    """The samples' contrast and colour over the real images': the mean spread of brightness, and around grey."""

    def spreads(pixels: np.ndarray) -> np.ndarray:
        colours = (image[..., :3].astype(np.float32) for image in pixels)
        each = [(grey.std(), (image - grey).std()) for image in colours for grey in [image.mean(2, keepdims=True)]]
        return np.mean(each, axis=0).clip(min=1)  # a level of 255: grey images have no colour to compare with

    contrast, colour = (spreads(samples) / spreads(real)).tolist()
    return contrast, colour


@dataclass(frozen=True)
class Trial:
    """Some samples, measured. Those of all trials come from the same seeds."""

    kid: float
    influences: Tensor
    """How much each sample adds to the KID, to first order."""
    vivid: float
    """The larger of the two figures of `vividness`."""
    copy_rate: float

    @classmethod
    def of(cls, features: Tensor, reference: Tensor, vivid: float, copy_rate: float) -> "Trial":
        """The unbiased KID of Bińkowski et al. 2018, over all pairs."""

        def similarities(rows: Tensor, columns: Tensor) -> Tensor:
            kernel = (rows.double() @ columns.double().T / rows.shape[1] + 1) ** 3
            return kernel.fill_diagonal_(0).sum(1) / (len(rows) - 1) if rows is columns else kernel.mean(1)

        own, across = similarities(features, features), similarities(features, reference)
        kid = own.mean() - 2 * across.mean() + similarities(reference, reference).mean()
        return cls(kid.item(), 2 * (own - across), vivid, copy_rate)

    def beats(self, other: "Trial") -> bool:
        """By mending a fault, or by more than chance. Both guidance and KID reward garish pictures and copies."""
        if self.vivid > max(other.vivid, MOST_VIVID) or self.copy_rate > max(other.copy_rate, COPY_LIMIT / 4):
            return False
        if self.vivid <= MOST_VIVID < other.vivid or max(2 * self.copy_rate, COPY_LIMIT / 2) <= other.copy_rate:
            return True
        error = (self.influences - other.influences).std().item() / math.sqrt(len(self.influences))
        return self.kid < other.kid - STANDARD_ERRORS * error


def alternatives(name: str, value: float) -> list[float]:
    """A lower and a higher value. A guidance scale counts from 1, where it has no effect."""
    if name == "sigma_min":
        return [float(f"{each:.2g}") for each in (value / 2.5, min(2 * value, 0.5))]
    return [round(1 + factor * (value - 1), 2) for factor in (0.5, 1.5)]


def tuned(
    sampling: SamplingConfig, names: Iterable[str], trial_of: Callable[[Options], Trial]
) -> tuple[Options, Trial, Trial]:
    """Tries one option after another. Returns their values, and the trials of the first settings and of those."""
    chosen = {name: getattr(sampling, name) for name in names}
    first = best = trial_of(chosen)
    for name, start in list(chosen.items()):
        for value in alternatives(name, start):
            if (trial := trial_of(chosen | {name: value})).beats(best):
                chosen[name], best = value, trial
    return chosen, first, best
