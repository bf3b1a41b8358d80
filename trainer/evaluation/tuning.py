"""Choosing sampling options by the samples that they give."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from trainer.config.flags import Options
from trainer.config.model import LONGEST_EMA, SamplingConfig
from trainer.evaluation.kid import Kid
from trainer.storage.copy_history import COPY_LIMIT

MOST_VIVID = 1.15  # strong guidance lowers KID while the pictures turn garish
STANDARD_ERRORS = 2  # of the samples; the real images are taken as given


def vividness(samples: np.ndarray, real: np.ndarray) -> tuple[float, float]:
    """The samples' contrast and colour over the real images': the mean spread of brightness, and around grey."""

    def variances(image: np.ndarray) -> tuple[float, float]:
        colours = image[..., :3].astype(float)
        grey = colours @ np.full(colours.shape[-1], 1 / colours.shape[-1])
        power = np.vdot(grey, grey) / grey.size
        return power - grey.mean() ** 2, np.vdot(colours, colours) / colours.size - power

    def spreads(pixels: np.ndarray) -> np.ndarray:
        each = np.sqrt(np.clip([*map(variances, pixels)], 0, None))
        return each.mean(axis=0).clip(min=1)  # a level of 255: grey images have no colour to compare with

    contrast, colour = (spreads(samples) / spreads(real)).tolist()
    return contrast, colour


@dataclass(frozen=True)
class Trial:
    """Some samples, measured. Those of all trials come from the same seeds."""

    kid: Kid
    vivid: float
    """The larger of the two figures of `vividness`."""
    copy_rate: float

    @classmethod
    def of(cls, features: Tensor, reference: Tensor, vivid: float, copy_rate: float) -> "Trial":
        return cls(Kid.of(features, reference), vivid, copy_rate)

    def beats(self, other: "Trial") -> bool:
        """By mending a fault, or by more than chance. Both guidance and KID reward garish pictures and copies."""
        if self.vivid > max(other.vivid, MOST_VIVID) or self.copy_rate > max(other.copy_rate, COPY_LIMIT / 4):
            return False
        if self.vivid <= MOST_VIVID < other.vivid or max(2 * self.copy_rate, COPY_LIMIT / 2) <= other.copy_rate:
            return True
        gain = other.kid - self.kid
        return gain.value > STANDARD_ERRORS * gain.sampling_error


def alternatives(name: str, value: float) -> list[float]:
    """A lower and a higher value. A guidance scale counts from 1, where it has no effect."""
    if name == "sigma_min":
        return [float(f"{each:.2g}") for each in (value / 2.5, min(2 * value, 0.5))]
    if name == "ema_length":
        return [value / 2, min(2 * value, LONGEST_EMA)]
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
