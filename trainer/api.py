"""The Python API."""

import os

import torch

from trainer import hardware
from trainer.build.model import build_pipeline
from trainer.pipeline import Pipeline
from trainer.storage.choice import announce
from trainer.storage.opening import open_model


def load(
    source: str | os.PathLike[str],
    *,
    best: bool = False,
    newest: bool = False,
    device: str | torch.device | None = None,
    precision: str = "auto",
    trust_code: bool = False,
) -> Pipeline:
    """Opens a run, a checkpoint, an export or a diffusers DDPM pipeline, by folder or Hub id, ready to `sample`.

    Of a run, it takes the newest checkpoint that does not copy its training images, and names it in the result's
    `origin`. `newest` takes the very newest, and `best` the one of lowest held-out error. `trust_code` allows
    importing a network that the model names.
    """
    device = torch.device(device or hardware.default_device())
    if device.type == "cpu":
        hardware.keep_freed_memory()
    model = open_model(os.fspath(source), best, newest)
    announce(model)
    return build_pipeline(model, device, hardware.resolved_precision(precision, device), trust_code)
