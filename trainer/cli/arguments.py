"""Arguments that several commands take."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.storage.saved_model import SavedModel

if TYPE_CHECKING:
    import torch

    from trainer.sampling.pipeline import Pipeline

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="A run, a checkpoint, an export or a diffusers pipeline.")
    add_choice_arguments(parser)


def add_choice_arguments(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_argument_group("checkpoint", "Of a run, by default the newest that does not copy its images.")
    choice.add_argument("--newest", action="store_true", help="Take the newest checkpoint, even if it copies.")
    choice.add_argument(
        "--best", action="store_true", help="Take that of lowest KID, or else of lowest held-out error."
    )
    parser.add_argument("--trust-code", action="store_true", help="Import the network that the model names.")
    parser.add_argument("--precision", choices=["auto", "bf16", "fp16", "fp32"], default="auto", help="Of the network.")


def open_source(arguments: argparse.Namespace, source: str | None = None) -> SavedModel:
    from trainer.storage.opening import announce, open_model

    model = open_model(source or arguments.source, arguments.best, arguments.newest)
    announce(model)
    return model


def pipeline_of(model: SavedModel, arguments: argparse.Namespace, device: "torch.device | None" = None) -> "Pipeline":
    from trainer import hardware
    from trainer.sampling.loading import build_pipeline

    device = device or hardware.default_device()
    hardware.tune(device)
    return build_pipeline(model, device, hardware.resolved_precision(arguments.precision, device), arguments.trust_code)


def picture_path(text: str) -> Path:
    if Path(text).suffix.lower() not in PICTURE_SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text} must end in one of {', '.join(PICTURE_SUFFIXES)}")
    return Path(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def natural(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def add_format_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=["png", "tiff", "npy"],
        default="png",
        help="tiff and npy are in the data's own units. [png]",
    )
