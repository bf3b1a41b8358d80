"""Imago: a trainer for image diffusion models. `trainer.fit(images).sample(4)` trains one and draws from it."""

import importlib
import platform
from typing import Any, NoReturn

from trainer.errors import NOT_ON_WINDOWS
from trainer.errors import UserError as UserError
from trainer.launcher import environment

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


def _fit_on_windows(*arguments: Any, **options: Any) -> NoReturn:
    raise UserError(NOT_ON_WINDOWS)


def __dir__() -> list[str]:
    return __all__  # so that a notebook completes the names that are imported on first use


def __getattr__(name: str) -> Any:
    if name == "fit" and platform.system() == "Windows":  # where the real one cannot even be imported
        return _fit_on_windows
    # On first use, so that `imago --help` does not wait for torch.
    if name in HOMES:
        with environment(TORCHINDUCTOR_CACHE_DIR=None):  # which importing torch's compiler would fill in
            return getattr(importlib.import_module(f"trainer.{HOMES[name]}"), name)
    raise AttributeError(f"module 'trainer' has no attribute {name!r}")
