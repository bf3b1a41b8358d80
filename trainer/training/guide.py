"""The guide for autoguidance: the run's own average, as it was after about a quarter of the steps so far."""

import math
from collections.abc import Mapping
from copy import deepcopy
from itertools import pairwise

from torch import Tensor, nn

from trainer.diffusion.denoiser import Denoiser

# Whatever the budget, so that every checkpoint has a guide: one that has trained 2.8 to 4.6 times less.
FIRST_SNAPSHOT, SPACING, WAITING = 16, 5 / 3, 2


def is_snapshot(step: int) -> bool:
    index = round(math.log(step / FIRST_SNAPSHOT, SPACING))
    return index >= 0 and step == round(FIRST_SNAPSHOT * SPACING**index)


class Snapshots(nn.Module):
    """The guide, and the networks that will take its place in turn."""

    def __init__(self, start: Denoiser) -> None:
        super().__init__()
        self.guide = deepcopy(start).requires_grad_(False)
        self.waiting = nn.ModuleList(deepcopy(self.guide.network).bfloat16() for _ in range(WAITING))

    def take(self, average: Denoiser) -> None:
        """Moves each up one place."""
        queue = [self.guide.network, *self.waiting, average.network]
        for earlier, later in pairwise(queue):
            earlier.load_state_dict(later.state_dict())

    def start_from(self, guide: Mapping[str, Tensor]) -> None:
        """Until the run has snapshots of its own."""
        self.guide.load_state_dict(guide)
        for network in self.waiting:
            network.load_state_dict(self.guide.network.state_dict())
