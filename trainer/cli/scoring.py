"""What `imago evaluate` and `imago compare` share."""

import argparse
from typing import TYPE_CHECKING, Literal

from trainer.cli.arguments import natural, positive
from trainer.config.dataset import DatasetConfig
from trainer.config.flags import add_flags, given_flags
from trainer.config.model import SamplingConfig

if TYPE_CHECKING:
    import torch

    from trainer.run.reference import Request


def count_or_all(text: str) -> int | Literal["all"]:
    return "all" if text == "all" else positive(text)


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="SOURCE", help="The real images; by default the run's own.")
    add("--condition.image", dest="pairs", metavar="SOURCE", help="For a paired model: the inputs that go with --data.")
    add("--count", type=positive, help="Images to score; by default half as many as there are real ones.")
    add("--reference", type=count_or_all, metavar="N|all", help="Real images to score against; by default --count.")
    add(
        "--class", dest="classes", action="append", default=[], metavar="NAME", help="This class only; may be repeated."
    )
    add("--all-classes", action="store_true", help="The --data images have no classes, and are a mixture of all.")
    add("--per-class", type=natural, metavar="N", help="Fill each class up to so many for its own figures. [192]")
    add("--seed", type=natural, default=0, help="Of the samples. [0]")
    add("--features", choices=["dinov2", "dinov2-large", "inception"], default="dinov2", help="The network. [dinov2]")
    add("--weights", metavar="PATH", help="Its weights on disk: DINOv2's folder, or Inception's file.")
    add("--overwrite", action="store_true", help="Replace the files that are named, unless they are inputs.")
    add("--json", action="store_true", help="Print JSON.")
    add_flags(parser, SamplingConfig, show_defaults=False)
    add_flags(parser, DatasetConfig, "dataset.", show_defaults=False)


def request_of(arguments: argparse.Namespace, is_scored: bool = True) -> "Request":
    from trainer.run.reference import Request

    return Request(
        arguments.data,
        given_flags(arguments, DatasetConfig, "dataset."),
        arguments.count,
        arguments.reference,
        list(dict.fromkeys(arguments.classes)),
        arguments.all_classes,
        arguments.per_class,
        is_scored,
        arguments.pairs,
    )


def joined_device() -> "torch.device":
    """Joins the other ranks, if a launcher started any."""
    from accelerate import PartialState

    from trainer import hardware
    from trainer.meeting import join

    join(kind := hardware.default_device().type)
    device = PartialState(cpu=kind == "cpu").device
    hardware.tune(device)
    return device
