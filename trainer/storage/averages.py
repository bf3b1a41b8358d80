"""Post-hoc EMA (Karras et al. 2024, section 3.2): an average of another length, mixed from those of a run."""

import logging
from collections.abc import Mapping
from functools import cache

import numpy as np
from ema_pytorch.post_hoc_ema import sigma_rel_to_gamma
from torch import Tensor

from trainer.config.model import LONGEST_EMA
from trainer.errors import UserError

logger = logging.getLogger(__name__)
LONGER = "longer_ema."
State = dict[str, Tensor]


def tracked_lengths(length: float) -> dict[str, float]:
    """By the prefix of their tensors in a checkpoint. `length` is that of the run's own average."""
    return {"model.": 0.0, "ema.": length} | ({LONGER: min(2 * length, LONGEST_EMA)} if length < LONGEST_EMA else {})


@cache  # which also keeps its warning from being repeated for every batch
def shares(lengths: tuple[float, ...], length: float, decay: float) -> list[float]:
    """How much of the way from the raw weights to each of these averages comes nearest to that of `length`.

    An average puts t^(γ+1) of its weight before the time t, so it lacks that share of the update at t. We fit this by
    least squares, for updates as large as the learning rate of a finished run. The paper fits the derivative, which
    takes many snapshots, and has no place for the raw weights.
    """
    if length > max(lengths):  # where the fit can be worse than none
        logger.warning("This run cannot give an EMA length of %g, and takes its longest, %g.", length, max(lengths))
        length = max(lengths)
    times = np.linspace(0, 1, 1000, endpoint=False)[:, None]
    powers = [sigma_rel_to_gamma(max(each, 1e-6)) + 1 for each in (*lengths, length)]
    lacking = times**powers * (1 - times) / np.maximum(decay, 1 - times)
    return np.linalg.lstsq(lacking[:, :-1], lacking[:, -1])[0].tolist()


def synthesized(tracked: Mapping[float, State], length: float, decay: float) -> State:
    """`tracked` has a denoiser's states at one step, by the length of their average. That of the raw weights is 0."""
    if length in tracked:
        return tracked[length]
    if not tracked:
        raise UserError("this model holds one weight average; only a run or a checkpoint can take another EMA length")
    raw, lengths = tracked[0], tuple(each for each in tracked if each)
    parts = [*zip(shares(lengths, length, decay), (tracked[each] for each in lengths), strict=True)]

    def mixed(name: str, weights: Tensor) -> Tensor:
        if not weights.is_floating_point():
            return tracked[min(lengths)][name]
        # Attention masks hold infinities, which have no difference.
        return weights + sum(share * (state[name] - weights).nan_to_num() for share, state in parts)

    return {name: mixed(name, weights) for name, weights in raw.items()}
