"""The packages that only some features need."""

import importlib
from typing import Any

from trainer.errors import UserError


def import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UserError(f"this needs {name}: pip install 'imago-diffusion[{name}]'") from None


def import_diffusers() -> Any:
    diffusers = import_extra("diffusers")
    diffusers.utils.logging.set_verbosity_error()
    return diffusers
