"""A trained model as plain data, wherever it was stored."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trainer.config.run import Config
from trainer.storage.pins import Pins
from trainer.storage.run_folder import RunFolder


@dataclass(frozen=True)
class SavedModel:
    config: Config
    classes: tuple[str, ...]
    weights: dict[str, Tensor]
    """The EMA denoiser's state."""
    step: int
    origin: str
    run: RunFolder | None = None
    pins: Pins = field(default_factory=dict)
    scheduler: dict[str, Any] = field(default_factory=dict)
    """The sampling settings of the diffusers pipeline that it descends from."""

    @property
    def autoencoder(self) -> str | None:
        """Where it is now. A run's config is newer than its checkpoints', and the pin guards against a wrong place."""
        latest = self.run.read_config() if self.run and "autoencoder" in self.pins else None
        return (latest and latest.model.autoencoder) or self.config.model.autoencoder
