"""The rules that fill in whatever the user left open. They run once, when a run is created; see docs/recipes.md."""

import math
from dataclasses import dataclass

from trainer.config.flags import Options
from trainer.config.run import Config

WIDTHS = (32, 48, 64, 96, 128, 192, 256)
COPY_CHECK_STEPS = 8
EVALUATION_PASSES = 3 * 6 + COPY_CHECK_STEPS  # for each image: three sets of weights or images, at six noise levels
PREVIEW_SHARE, EVALUATION_SHARE, MOST_REVIEWS = 0.02, 0.025, 25


@dataclass(frozen=True)
class Facts:
    images: int
    shape: tuple[int, int, int]
    """Of what is diffused: pixels or latents."""
    classes: int
    ranks: int
    on_gpu: bool
    flops: float
    """Nominal, for all ranks together."""


def derived(config: Config, facts: Facts) -> Config:
    if not (config.steps or config.epochs or config.minutes):
        config = config.updated({"minutes": 15 if config.data else 2.5})
    config = config.filled({"size": config.image_size, "batch": default_batch(config, facts)})
    assert config.batch
    if config.epochs:
        config = config.filled({"steps": math.ceil(config.epochs * facts.images / config.batch)})
    config = config.filled(network(config, facts))
    config = config.filled(training(config, facts))
    return with_intervals(config, facts.ranks, facts.classes) if config.steps else config


def default_batch(config: Config, facts: Facts) -> int:
    """On a CPU it does not depend on the rank count, where that divides it."""
    _, height, width = facts.shape
    per_gpu = min(128, max(8, 2**18 // (height * width)))
    target = min(per_gpu * facts.ranks, 1024) if facts.on_gpu else 32 if height * width <= 32 * 32 else 16
    parts = facts.ranks * config.accumulate
    return math.ceil(target / parts) * parts


def unet_widths(width: int, side: int) -> list[int]:
    """Levels down to between 4 and 7 patches a side, widening as they go."""
    levels = max(1, int(math.log2(max(side, 4) / 4)) + 1)
    return [width * (2, 3, 4, 6)[min(level, 3)] // 2 for level in range(levels)]


def unet_flops(widths: list[int], depth: int, patches: int) -> float:
    """Forward and backward, for one image: four 3×3 convolutions a level and depth, and a third more for the rest."""
    return sum(4 / 3 * 3 * 2 * 4 * 9 * depth * width**2 * patches / 4**level for level, width in enumerate(widths))


def images_to_see(config: Config, facts: Facts, flops_per_image: float) -> float:
    assert config.batch
    return config.steps * config.batch if config.steps else 60 * (config.minutes or 0) * facts.flops / flops_per_image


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
    patch = config.model.patch or (2 if is_lean and side >= 24 else 1)
    chosen: Options = {}
    for base in WIDTHS if is_lean else (32, 64, 128):
        widths, depth = unet_widths(base, side // patch), 1 if base < 96 else 2
        seen = images_to_see(config, facts, unet_flops(widths, depth, height * width // patch**2))
        # A wider network learns more from each image, but only once it has seen enough, of enough different ones.
        if chosen and (seen < 12_000 * (base / 32) ** 3 or facts.images < 400 * (base / 64) ** 3):
            break
        if not is_lean:  # UNet2DModel halves without padding
            widths = widths[: (math.gcd(height, width) & -math.gcd(height, width)).bit_length()]
        chosen = {"model.widths": widths, "model.depth": depth, "model.patch": patch}
    return chosen


def training(config: Config, facts: Facts) -> Options:
    assert config.batch
    _, height, width = facts.shape
    widths = list(config.model.widths or [64])
    cost = unet_flops(widths, config.model.depth or 1, height * width // (config.model.patch or 1) ** 2)
    seen = images_to_see(config, facts, cost)
    steps, epochs = seen / config.batch, seen / facts.images
    # From nothing at 50 passes over the data to full strength at 800.
    strength = min(1, max(0, math.log2(max(epochs, 1) / 50) / 4)) if config.regularize else 0
    rate = (4.5e-3 if config.optimizer.kind == "muon" else 1.5e-3) * min(1, 32 / widths[0]) ** 0.5
    rate *= min(2, (config.batch / 16) ** 0.5) * min(1, 2000 / steps) ** 0.25
    if config.init:
        rate /= 8
    return {
        "model.dropout": round(0.15 * strength, 2),
        "diffusion.augment": round(0.2 * strength, 2),
        "diffusion.noise_mean": round(-0.4 + 0.5 * math.log(math.sqrt(height * width) / 32), 2),
        "optimizer.lr": float(f"{rate:.2g}"),
        "optimizer.weight_decay": 0.01,
        "optimizer.warmup": int(min(steps / 10, max(30, steps / 100), 1000)),
        "optimizer.ema_length": 0.05 if steps < 5000 else 0.08,
    }


def preview_passes(config: Config, count: int, classes: int) -> float:
    """Network passes over single images. A training step costs about three for each image of its batch."""
    guided = classes > 0 and config.sampling.guidance != 1
    return count * config.sampling.steps * (1 + guided) * (1 + (config.sampling.sampler == "heun"))


def with_intervals(config: Config, ranks: int, classes: int) -> Config:
    """As many previews and evaluations as fit their shares of the time. The main rank does them alone."""
    assert config.steps and config.batch
    steps = config.steps
    passes = 3 * steps * config.batch / ranks
    config = config.filled({"eval.count": int(min(256, max(16, EVALUATION_SHARE * passes / (10 * EVALUATION_PASSES))))})

    def interval(share: float, cost: float) -> int:
        times = min(MOST_REVIEWS, int(share * passes / max(cost, 1)))
        return math.ceil(steps / times / config.log.every) * config.log.every if times > 1 else 0

    return config.filled(
        {
            "preview.every": interval(PREVIEW_SHARE, preview_passes(config, config.preview.count, classes)),
            "eval.every": interval(EVALUATION_SHARE, (config.eval.count or 0) * EVALUATION_PASSES),
        }
    )


def paced(config: Config, seconds_per_step: float, step: int, ranks: int, classes: int) -> Config:
    """Fixes the step count of a budget in minutes, leaving time for previews and evaluation."""
    assert config.minutes and config.batch
    affordable = 60 * config.minutes / seconds_per_step
    final = preview_passes(config, config.preview.final, classes) * ranks / (3 * config.batch)
    steps = max(affordable / 2, affordable * (1 - PREVIEW_SHARE - EVALUATION_SHARE) - final)
    # The steps so far ran at the full rate, so the fall must not begin before this one.
    earliest = math.ceil(step / (1 - config.optimizer.decay)) if config.optimizer.decay < 1 else step
    is_first_budget = config.eval.count is None
    return with_intervals(
        config.updated({"steps": max(round(steps), earliest if is_first_budget else step)}), ranks, classes
    )
