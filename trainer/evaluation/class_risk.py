"""Which classes a run may have memorised by now, and how a check for copies shares its samples among them."""

from dataclasses import dataclass

import numpy as np

from trainer.storage.copy_tally import PROVING_SAMPLES, Tally

MOST_FIRST_SAMPLES, MOST_OF_A_CLASS = 960, 960
PROVABLE_RATE = 0.0125  # a higher one takes more samples to tell from the limit than are ever drawn
Counts = dict[int, int]
"""Of samples, by label. A model without classes has the one label -1."""


def labels_of(counts: Counts) -> np.ndarray:
    return np.repeat(np.array(list(counts), np.int64), list(counts.values()))


def in_turn(labels: list[int], count: int, turn: int) -> Counts:
    """Where there are too many classes for each to get a sample, another `turn` gives others theirs."""
    if not labels:
        return {}
    found, counts = np.unique(np.take(labels, turn + np.arange(count), mode="wrap"), return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


@dataclass(frozen=True)
class ClassRisk:
    sizes: dict[int, int]
    """Different training images, by label."""
    repeats: dict[int, int]
    """How often an epoch shows them."""

    def at_risk(self, step: int, safe_steps: float) -> list[int]:
        """The riskiest first: those whose images are fewest and most repeated.

        `safe_steps` is the run's, and so that of its most repeated class.
        """
        most = max(self.repeats.values())
        # A check's step is rounded, so the first may come just before its time.
        exposed = [label for label, times in self.repeats.items() if (step + 1) * times > safe_steps * most]
        return sorted(exposed, key=self.risk, reverse=True)

    def risk(self, label: int) -> float:
        return self.repeats[label] / self.sizes[label]

    def required(self, at_risk: list[int]) -> Counts:
        """A class shares the samples that would clear it with those that are at least half as risky."""
        risks = -np.array([self.risk(label) for label in at_risk])
        peers = np.searchsorted(risks, risks / 2, side="right")
        return dict(zip(at_risk, np.ceil(PROVING_SAMPLES / peers).astype(int).tolist(), strict=True))


def first_round(required: Counts, turn: int) -> Counts:
    """All that is required. Of very many classes, the riskiest get theirs and the rest take turns."""
    if sum(required.values()) <= MOST_FIRST_SAMPLES:
        return required
    labels = list(required)
    sure = int(np.searchsorted(np.cumsum(list(required.values())), MOST_FIRST_SAMPLES / 2))
    rest = np.roll(labels[sure:], -turn).tolist()
    fitting = int(np.searchsorted(np.cumsum([required[label] for label in rest]), MOST_FIRST_SAMPLES / 2))
    return {label: required[label] for label in (*labels[:sure], *rest[:fitting])}


def next_round(tallies: dict[int, Tally], at_risk: list[int], affordable: int) -> Counts:
    """More samples of the classes that those may yet clear, beginning with any that has shown a copy."""

    def is_open(tally: Tally) -> bool:
        is_provable = tally.samples < PROVING_SAMPLES or tally.excess <= PROVABLE_RATE
        return not tally.is_proven and is_provable and tally.samples < MOST_OF_A_CLASS

    if any(label in tallies and not (is_open(tallies[label]) or tallies[label].passes) for label in at_risk):
        return {}  # the checkpoint is lost
    labels = [label for label in at_risk if label not in tallies or is_open(tallies[label])]
    doubtful = [label for label in labels if label in tallies and tallies[label].copies]
    counts = {}
    for label in sorted(doubtful, key=lambda label: -tallies[label].excess) or labels:
        wanted = PROVING_SAMPLES - (tallies[label].samples % PROVING_SAMPLES if label in tallies else 0)
        if wanted > affordable:
            break
        counts[label], affordable = wanted, affordable - wanted
    return counts
