"""A folder to share: the model, in our format, diffusers' or ONNX, with samples and a model card."""

import shutil
from pathlib import Path

import torch

from trainer.sampling.loading import build_pipeline
from trainer.sampling.model_card import SAMPLES, write_card
from trainer.storage.diffusers_format import write_pipeline
from trainer.storage.export import write_export
from trainer.storage.saved_model import SavedModel


def write_shared(
    model: SavedModel,
    folder: Path,
    format: str = "imago",
    licence: str | None = None,
    name: str = ".",
    trust_code: bool = False,
) -> None:
    """The card shows the folder's samples.png, or else the run's own preview of this step. Its code opens `name`."""
    if format == "diffusers":
        write_pipeline(model, folder)
    elif format == "onnx":
        from trainer.sampling.onnx_export.folder import write_onnx  # which needs the extra

        write_onnx(build_pipeline(model, torch.device("cpu"), "fp32", trust_code), folder)
    else:
        write_export(model, folder)
    # The previews of a model that takes an image show the user's own images.
    needs_samples = not model.config.condition.takes_image and not (folder / SAMPLES).exists()
    if needs_samples and model.run and model.run.preview(model.step).exists():
        shutil.copyfile(model.run.preview(model.step), folder / SAMPLES)
    write_card(model, folder, format, licence, name)
