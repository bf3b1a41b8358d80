"""Imago: a trainer for image diffusion models. `trainer.load(RUN).sample(4)` draws from what it has trained."""

import importlib
from typing import Any

from trainer.errors import UserError

__all__ = ["UserError", "load"]


def __getattr__(name: str) -> Any:
    # On first use, so that `imago --help` does not wait for torch.
    if name == "load":
        return importlib.import_module("trainer.api").load
    raise AttributeError(f"module 'trainer' has no attribute {name!r}")
