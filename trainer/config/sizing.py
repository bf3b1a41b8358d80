"""Which network a budget and a data set can make use of; see docs/recipes.md."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from trainer.config.flags import Options
from trainer.config.run import Config

VALUES_PER_CPU_PASS = 2**22  # in one activation of the top level


@dataclass(frozen=True)
class Facts:
    images: int
    distinct_images: int
    shape: tuple[int, int, int]
    """Of what is diffused: pixels or latents."""
    classes: int
    ranks: int
    on_gpu: bool
    flops: float
    """Nominal, for all ranks together."""


class Rung(NamedTuple):
    """A wider network learns more from each image, but only once it has seen enough, of enough different ones."""

    widths: tuple[int, ...]
    depth: int
    attended: int
    images_seen: float
    images: int


LEAN_LADDER = (
    Rung((32, 48, 64, 64), 1, 1, 0, 0),
    Rung((48, 48, 64, 96), 1, 1, 1e4, 0),
    Rung((64, 96, 128, 128), 1, 2, 4e4, 0),
    Rung((96, 128, 192, 256), 1, 2, 2.5e5, 500),
    Rung((128, 192, 256, 384), 2, 2, 2e6, 3_000),
    Rung((192, 256, 384, 512), 2, 2, 1e7, 20_000),
    Rung((256, 384, 512, 768), 3, 2, 5e7, 100_000),
)
# The last is the network of diffusers' training example.
DIFFUSERS_LADDER = (
    Rung((32, 64, 64, 128), 1, 0, 0, 0),
    Rung((64, 128, 128, 256), 2, 0, 2e5, 0),
    Rung((128, 128, 256, 256, 512, 512), 2, 0, 2e6, 3_000),
)


def network(config: Config, facts: Facts) -> Options:
    _, height, width = facts.shape
    side = min(height, width)
    if config.model.kind == "blog":
        return {"model.widths": [side * multiplier for multiplier in (1, 2, 4, 8)]}
    if config.model.kind == "dit":
        return {"model.widths": [384], "model.depth": 12, "model.patch": math.gcd(height, width, max(2, side // 16))}
    if config.model.kind == "custom":
        return {}
    is_lean = config.model.kind == "unet"
    patch = (config.model.patch or (2 if side >= 24 else 1)) if is_lean else 1
    levels = max(1, (side // patch // 4).bit_length())  # down to between 4 and 7 patches a side
    while not is_lean and math.gcd(height, width) % 2 ** (levels - 1):  # UNet2DModel halves without padding
        levels -= 1

    def options(rung: Rung) -> Options:
        widths = [rung.widths[min(level, len(rung.widths) - 1)] for level in range(levels)]
        return {
            "model.widths": widths,
            "model.depth": rung.depth,
            "model.patch": patch,
            "model.attended": rung.attended,
        }

    def is_earned(rung: Rung) -> bool:
        seen = images_to_see(config.updated(options(rung)), facts)
        return facts.distinct_images >= rung.images and seen >= rung.images_seen

    return options([*filter(is_earned, LEAN_LADDER if is_lean else DIFFUSERS_LADDER)][-1])


def passes(config: Config, facts: Facts) -> int:
    """For each launch anew. A CPU gains no speed from a larger pass, and would only use more memory."""
    model = config.model
    if config.accumulate or facts.on_gpu or not model.widths or model.kind == "custom":
        return config.accumulate or 1
    assert config.batch
    share, values = (
        config.batch // facts.ranks,
        facts.shape[1] * facts.shape[2] * model.widths[0] / (model.patch or 1) ** 2,
    )
    divisors = (count for count in range(1, share) if share % count == 0)
    return next((count for count in divisors if share / count * values <= VALUES_PER_CPU_PASS), share)


def images_to_see(config: Config, facts: Facts) -> float:
    assert config.batch
    if config.steps:
        return config.steps * config.batch
    timed = 60 * (config.minutes or 0) * facts.flops / flops_per_image(config, facts)
    return min(timed, (config.epochs or math.inf) * facts.images)


def flops_per_image(config: Config, facts: Facts) -> float:
    """Roughly, forward and backward: 6 for each weight and position that it is applied at."""
    model = config.model
    patches = facts.shape[1] * facts.shape[2] / (model.patch or 1) ** 2
    # A transformer block has 12·width² weights. A level has four 3×3 convolutions, and a third more besides.
    weights = {"dit": 12, "unet": 48}.get(model.kind, 100) * (model.depth or 2)
    return sum(6 * weights * width**2 * patches / 4**level for level, width in enumerate(model.widths or [64]))
