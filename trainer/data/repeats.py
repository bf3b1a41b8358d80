"""How often an epoch shows the same picture, which sets how soon a model can memorise it."""

import numpy as np

from trainer.data.classes import members


def repeats_by_label(looks: np.ndarray, labels: np.ndarray, showings: np.ndarray | None = None) -> dict[int, int]:
    """Of each class's most repeated pictures, not counting a hundredth of its files.

    Files with equal `looks` are one picture. `showings` is how often an epoch shows each file; by default once.
    """
    _, picture = np.unique(looks, return_inverse=True)
    times = np.bincount(picture, showings)[picture]
    return {label: int(np.quantile(times[group], 0.99)) for label, group in members(labels).items()}
