"""The other weight averages that a model can sample from."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field

from trainer.diffusion.denoiser import Denoiser
from trainer.storage.averages import State, synthesized


@dataclass(frozen=True)
class Averages:
    own_length: float | None = None
    """Of the average that the model's denoiser holds."""
    tracked: Mapping[float, State | Denoiser] = field(default_factory=dict)
    """By their length: a checkpoint's states, or the denoisers of a run, which are still changing."""

    def denoiser_at(self, own: Denoiser, length: float | None, decay: float) -> Denoiser:
        if length is None or length == self.own_length:
            return own
        states = {key: each.state_dict() if isinstance(each, Denoiser) else each for key, each in self.tracked.items()}
        other = deepcopy(own)
        other.load_state_dict(synthesized(states, length, decay))
        return other
