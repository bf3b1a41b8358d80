"""How much a budget lets a network see, and which size of it that earns."""

import math
from dataclasses import dataclass

from trainer.config.flags import Options
from trainer.config.model import ModelConfig
from trainer.config.run import Config, Plan
from trainer.config.section import format_size
from trainer.errors import UserError
from trainer.models.network import Size
from trainer.models.registry import NetworkType
from trainer.storage.safe_steps import SAFE_PASSES

VALUES_PER_CPU_PASS = 2**22  # in one activation of the top level
# Estimates for a GPU, from the counts in docs/speed.md. However small a step is, the host needs this long to launch it.
LAUNCH_SECONDS, EAGER_SLOWDOWN, COMPILE_SECONDS = 0.006, 2.5, 120


@dataclass(frozen=True)
class Workload:
    """What the rules go by, besides the options: the data, the kind of network and the machines."""

    images: int
    distinct_images: int
    repeats: int
    """How often the most repeated images are in the set, not counting a hundredth of it."""
    shape: tuple[int, int, int]
    """Of what is diffused: pixels or latents."""
    classes: int
    network: NetworkType
    ranks: int
    on_gpu: bool
    flops: float
    """Nominal, for all ranks together."""
    gpu_memory: int = 0
    """Of the smallest."""
    safe_passes: int = SAFE_PASSES
    """Over an image, before it may be memorised. Fewer where the source of a fine-tune has seen the same images."""


def with_network_size(config: Config, workload: Workload) -> Config:
    def options(size: Size) -> Options:
        shared = {name: value for name, value in size.options.items() if name in ModelConfig.model_fields}
        own = {name: value for name, value in size.options.items() if name not in shared}
        return {f"model.{name}": value for name, value in shared.items()} | {
            "model.options": own | config.model.options
        }

    def is_earned(size: Size) -> bool:
        seen = images_to_see(config.updated(options(size)), workload)
        return workload.distinct_images >= size.distinct_images and seen >= size.images_seen

    smallest, *larger = workload.network.rules.sizes(*workload.shape[1:], config.model.sizes() | config.model.options)
    chosen = options([smallest, *filter(is_earned, larger)][-1])
    return config.filled(chosen).updated({"model.options": chosen["model.options"]})


def passes(config: Plan, workload: Workload) -> int:
    """For each launch anew. A CPU gains no speed from a larger pass, and would only use more memory."""
    model = config.model
    if config.accumulate or workload.on_gpu or not model.widths:
        return config.accumulate or 1
    share = config.batch // workload.ranks
    values = workload.shape[1] * workload.shape[2] * model.widths[0] / (model.patch or 1) ** 2
    divisors = (count for count in range(1, share) if share % count == 0)
    return next((count for count in divisors if share / count * values <= VALUES_PER_CPU_PASS), share)


def step_seconds(config: Config, workload: Workload) -> float:
    """Nominal, and on a GPU compiled."""
    assert config.batch
    return max(config.batch * flops_per_image(config, workload) / workload.flops, LAUNCH_SECONDS * workload.on_gpu)


def compiles(config: Config, workload: Workload) -> bool:
    """By the whole budget, and not by what is left of it, so that a resumed run computes as it did before."""
    if config.compile is not None or not workload.on_gpu:
        return bool(config.compile)
    steps = steps_of_epochs(config, workload) if config.minutes else config.steps
    eager = min(
        (steps or math.inf) * step_seconds(config, workload) * EAGER_SLOWDOWN, 60 * (config.minutes or math.inf)
    )
    return eager * (1 - 1 / EAGER_SLOWDOWN) > COMPILE_SECONDS


def images_to_see(config: Config, workload: Workload) -> float:
    assert config.batch
    if config.steps:
        return config.steps * config.batch
    slowdown = EAGER_SLOWDOWN if workload.on_gpu and not compiles(config, workload) else 1
    steps = 60 * (config.minutes or 0) / (slowdown * step_seconds(config, workload))
    return min(steps * config.batch, (config.epochs or math.inf) * workload.images)


def steps_of_epochs(config: Config, workload: Workload) -> int | None:
    assert config.batch
    return math.ceil(config.epochs * workload.images / config.batch) if config.epochs else None


def flops_per_image(config: Config, workload: Workload) -> float:
    return workload.network.rules.flops(*workload.shape[1:], config.model.sizes() | config.model.options)


def check_network(config: Config, network: NetworkType, stride: int) -> None:
    """`stride` is the autoencoder's. Options that are not derived yet pass."""
    model, options = config.model, config.model.sizes() | config.model.options
    multiple = stride * network.rules.side_multiple(options)
    if any(side % multiple for side in config.image_size):
        raise UserError(
            f"this network cannot take --size {format_size(config.image_size)}: sides must be multiples of {multiple}"
        )
    network.rules.check(options)
    if model.checkpointing and not network.takes("checkpointing"):
        raise UserError("--model.checkpointing is for the transformer; to save memory here, raise --accumulate")
    if config.condition.text and not network.takes("token_width"):
        raise UserError("--condition.text needs the lean U-Net, the transformer, or a Network that takes `token_width`")
    if model.dropout == "auto" and not network.takes("dropout"):
        raise UserError("--model.dropout auto needs a Network whose constructor takes `dropout`")
