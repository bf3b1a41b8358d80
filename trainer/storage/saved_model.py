"""A trained model as plain data, wherever it was stored."""

from dataclasses import dataclass

from torch import Tensor

from trainer.config.run import Config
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
