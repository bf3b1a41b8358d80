"""Imago: a trainer for image diffusion models. `trainer.fit(images).sample(4)` trains one and draws from it."""

import importlib
from typing import Any

from trainer.errors import UserError as UserError

HOMES = {
    "fit": "fitting",
    "load": "sampling.loading",
    "Batch": "training.objective",
    "Objective": "training.objective",
    "Denoising": "training.objective",
    "Callback": "training.callback",
    "Trainer": "training.trainer",
    "Denoiser": "diffusion.denoiser",
    "Network": "models.network",
    "Size": "models.network",
}
__all__ = ["UserError", *HOMES]


def __getattr__(name: str) -> Any:
    # On first use, so that `imago --help` does not wait for torch.
    if name in HOMES:
        return getattr(importlib.import_module(f"trainer.{HOMES[name]}"), name)
    raise AttributeError(f"module 'trainer' has no attribute {name!r}")
