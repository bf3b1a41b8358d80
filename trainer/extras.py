"""The packages that only some features need."""

import importlib
import os
from typing import Any

from trainer.errors import UserError


def import_extra(name: str, extra: str | None = None) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UserError(f"this needs {name}: pip install 'imago-diffusion[{extra or name}]'") from None


def import_diffusers() -> Any:
    diffusers = import_extra("diffusers")
    diffusers.utils.logging.set_verbosity_error()
    return diffusers


def import_onnx() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports its use to Microsoft
    for name in ("onnx", "onnx_ir", "onnxscript", "onnxruntime"):
        import_extra(name, "onnx")
