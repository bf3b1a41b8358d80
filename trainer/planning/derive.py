"""The rules that fill in whatever the user left open. They run once, when a run is created; see docs/recipes.md."""

import math

from trainer.config.flags import Options, validate
from trainer.config.run import Config, Plan
from trainer.planning.length import with_budget
from trainer.planning.pacing import with_intervals
from trainer.planning.sizing import Workload, images_to_see, with_network_size

FINE_TUNING_SLOWDOWN = 3
PASSES_TO_PRIME = 150  # shorter runs seldom need regularising, and are a little better without
LARGE_GPU_BYTES, FEWEST_PER_GPU, LARGEST_BATCH = 45e9, 8, 4096


def derived(config: Config, workload: Workload) -> Plan:
    config = config.filled({"size": config.image_size, "batch": default_batch(config, workload)})
    config = with_budget(config, workload)
    config = with_network_size(config, workload)
    plan = validate(Plan, config.filled(training(config, workload)).options())
    return with_intervals(plan, workload) if plan.steps else plan


def default_batch(config: Config, workload: Workload) -> int:
    """On a CPU it does not depend on the rank count, where that divides it."""
    _, height, width = workload.shape
    if workload.on_gpu:
        pixels = 2**19 if workload.gpu_memory >= LARGE_GPU_BYTES else 2**18
        filling = workload.ranks * min(pixels // 2**10, max(FEWEST_PER_GPU, pixels // (height * width)))
        # A batch that holds much of a small set tells the network little more than a smaller one.
        useful = min(LARGEST_BATCH, 2 ** max(8, workload.distinct_images.bit_length() - 4))
        target = min(filling, max(useful, FEWEST_PER_GPU * workload.ranks))
    else:
        target = 32 if height * width <= 32 * 32 else 16
    parts = workload.ranks * (config.accumulate or 1)
    return math.ceil(target / parts) * parts


def training(config: Config, workload: Workload) -> Options:
    assert config.batch
    _, height, width = workload.shape
    steps = images_to_see(config, workload) / config.batch
    narrowness = min(1, 48 / (config.model.widths or [64])[0])
    rate = 6e-3 * narrowness**0.5 if config.optimizer.kind == "muon" else 2e-3 * narrowness
    rate *= min(1.5, config.batch / 32) ** 0.5 * min(1, 1000 / steps) ** 0.25
    return {
        "model.dropout": "auto" if config.regularize and workload.network.takes("dropout") else 0,
        "diffusion.augment": augmentation(config, workload) if config.regularize else 0,
        "diffusion.noise_mean": round(noise_mean(config, height * width), 2),
        "optimizer.lr": float(f"{rate / (FINE_TUNING_SLOWDOWN if config.init else 1):.2g}"),
        "optimizer.weight_decay": 0.01,
        "optimizer.warmup": int(min(steps / 10, max(30, steps / 100), 1000)),
        "optimizer.ema_length": 0.05 if steps < 5000 else 0.08,
        "sampling.sigma_min": sigma_min(config, workload),
    }


def augmentation(config: Config, workload: Workload) -> str:
    """A network that first meets it late shows it in its samples, and its guide makes that worse."""
    passes = images_to_see(config, workload) * workload.repeats / workload.images
    return "primed" if passes >= PASSES_TO_PRIME else "auto"


def sigma_min(config: Config, workload: Workload) -> float:
    """A briefly trained network leaves more speckle than detail at the lowest noise levels."""
    highest = 0.03 if config.dataset.range else 0.1  # an instrument's own noise is part of its data
    return round(min(highest, max(0.005, 0.1 * (1e5 / images_to_see(config, workload)) ** 0.5)), 3)


def with_lower_sigma_min(config: Plan, given: Options, workload: Workload) -> Plan:
    """For a model that was trained before: more training can only lower the last noise level."""
    lowest = min(config.sampling.sigma_min or 1, sigma_min(config, workload))
    return config if "sampling.sigma_min" in given else config.updated({"sampling.sigma_min": lowest})


def noise_mean(config: Config, pixels: int) -> float:
    """Latents have about twice the spread of pixels, and rectified flow is usually centred on t = ½."""
    mean = 0.0 if config.model.autoencoder or config.diffusion.process == "flow" else -0.8
    if factor := config.condition.upscale:  # it draws only the details under one pixel of its input, at any size
        return mean - 0.5 + 0.5 * math.log(factor / 4)
    return mean + 0.25 * math.log(max(1, pixels / 32**2))
