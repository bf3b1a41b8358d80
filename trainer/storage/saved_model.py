"""A trained model as plain data, wherever it was stored."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from trainer.config.model import SamplingConfig
from trainer.config.run import Config
from trainer.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from torch import Tensor


class Pin(TypedDict, total=False):
    """Exactly which outside input a model was made from. It holds no path, so it can be shared."""

    sha256: str
    """Of the content, wherever that lies."""
    commit: str
    """Of an input from the Hub."""
    step: int
    """Of the model that a fine-tune began from."""
    normalized: bool
    """An autoencoder's `latents_mean` and `latents_std` are applied. Format 1 ignored them."""


Pins = dict[str, Pin]
"""By input: `data`, `held_out`, `pairs`, `autoencoder`, `encoder` and `init`."""


def at_commit(commit: str | None) -> Pin:
    return {"commit": commit} if commit else {}


@dataclass(frozen=True)
class SavedModel:
    config: Config
    classes: tuple[str, ...]
    weights: dict[str, "Tensor"]
    """The EMA denoiser's state."""
    step: int
    origin: str
    run: RunFolder | None = None
    pins: Pins = field(default_factory=dict)
    scheduler: dict[str, Any] = field(default_factory=dict)
    """The sampling settings of the diffusers pipeline that it descends from."""
    guide: dict[str, "Tensor"] = field(default_factory=dict)
    """The state of the earlier denoiser for autoguidance, if it has one."""
    untuned: SamplingConfig | None = None
    """The run's own sampling options, where `config` has those that were chosen for this checkpoint."""
    class_counts: dict[str, int] = field(default_factory=dict)
    """Of different training images. Formats 1 to 4 do not say."""
    tracked: dict[float, dict[str, "Tensor"]] = field(default_factory=dict)
    """Of a checkpoint: the states that `weights` is made from, by their EMA length."""

    @property
    def ema_length(self) -> float | None:
        """Of `weights`."""
        asked = self.config.sampling.ema_length
        return self.config.optimizer.ema_length if asked is None else asked

    @property
    def autoencoder(self) -> str | None:
        """Where it is now. A run's config is newer than its checkpoints', and the pin guards against a wrong place."""
        latest = self.run.read_config() if self.run and "autoencoder" in self.pins else None
        return (latest and latest.model.autoencoder) or self.config.model.autoencoder

    @property
    def encoder(self) -> str | None:
        """The same for its text encoder."""
        latest = self.run.read_config() if self.run and "encoder" in self.pins else None
        return (latest or self.config).condition.encoder if self.config.condition.text else None
