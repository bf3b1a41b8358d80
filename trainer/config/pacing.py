"""Dividing a run's time between steps, previews and evaluations.

Costs are counted in passes of the network over one image. A training step takes three for each image of a rank.
"""

import math
from collections.abc import Iterator
from itertools import count, takewhile

from trainer.config.budget import steps_of_epochs
from trainer.config.flags import Options
from trainer.config.run import Config
from trainer.config.sizing import Facts, flops_per_image

PREVIEW_SHARE, EVALUATION_SHARE, MOST_REVIEWS = 0.015, 0.0175, 25
FINAL_PREVIEW_SHARE, FINAL_COUNTS = 0.03, (32, 24, 16, 8)
FIRST_CHECK_PASSES, FIRST_CHECK_STEP, CHECK_SPACING = 32, 64, 2**0.5
# A first look; the fewest samples that can show a rate to be under 2%; and the most that are drawn to settle it.
QUICK_SAMPLES, FULL_SAMPLES, MOST_SAMPLES = 32, 160, 960
CHECK_SHARE, OVERRUN_SHARE, MOST_CHECK_STEPS = 0.2, 0.025, 50
ERROR_CALLS = 3 * 6  # three sets of weights or images, at six noise levels
DECODER_FLOPS_PER_PIXEL = 1e7  # of Stable Diffusion's autoencoder


def step_cost(config: Config, facts: Facts) -> float:
    assert config.batch
    return 3 * config.batch / facts.ranks


def passes_per_call(config: Config, facts: Facts, count: int) -> float:
    """On a GPU an eager call is never quick, however small."""
    return max(count, step_cost(config, facts) / 2) if facts.on_gpu and count else count


def preview_cost(config: Config, facts: Facts, count: int) -> float:
    sampling = config.sampling
    calls = sampling.steps * (1 + (facts.classes > 0 and sampling.guidance != 1)) * (1 + (sampling.sampler == "heun"))
    decoding = DECODER_FLOPS_PER_PIXEL * math.prod(config.image_size) if config.model.autoencoder else 0
    return calls * passes_per_call(config, facts, count) + count * decoding / (flops_per_image(config, facts) / 3)


def check_sampling(config: Config) -> Options:
    """Copies are sought in what users will draw, since fewer steps hide half of them. Only a slow sampler gives way."""
    return {"sampler": "dpmpp-2m-sde", "steps": 24} if config.sampling.steps > MOST_CHECK_STEPS else {}


def check_cost(config: Config, facts: Facts, count: int) -> float:
    sampling = {f"sampling.{name}": value for name, value in check_sampling(config).items()}
    return preview_cost(config.updated(sampling) if sampling else config, facts, count)


def check_steps(config: Config, facts: Facts, until: float) -> Iterator[int]:
    """When a run looks for copying. Memorising grows with the logarithm of the passes, and the budget has no say."""
    assert config.batch
    first = max(FIRST_CHECK_STEP, FIRST_CHECK_PASSES * facts.distinct_images / config.batch)
    steps = (round(first * CHECK_SPACING**index) for index in count())
    return takewhile(lambda step: config.regularize and step <= until, steps)


def most_check_samples(config: Config, facts: Facts, step: int) -> int:
    """A checkpoint that is not cleared is lost to the user, which is worth some time, if the budget has it left."""
    steps = CHECK_SHARE * step
    if config.minutes and config.steps:
        steps = min(steps, OVERRUN_SHARE * step + (config.steps - step) / 2)
    further = steps * step_cost(config, facts) / check_cost(config, facts, FULL_SAMPLES)
    return min(MOST_SAMPLES, FULL_SAMPLES * (1 + int(further)))


def final_count(config: Config, facts: Facts, steps: float) -> int:
    """Samples in the grid at the end of a run of so many steps."""
    allowed = FINAL_PREVIEW_SHARE * steps * step_cost(config, facts)
    fitting = next((count for count in FINAL_COUNTS if preview_cost(config, facts, count) <= allowed), FINAL_COUNTS[-1])
    return fitting if config.preview.final is None else config.preview.final


def evaluation_cost(config: Config, facts: Facts, count: int) -> float:
    return check_cost(config, facts, count) + ERROR_CALLS * passes_per_call(config, facts, count)


def closing_steps(config: Config, facts: Facts, steps: float, is_suspect: bool = False) -> float:
    """How many training steps would take as long as the pictures and measurements at the end of so many."""
    cost = preview_cost(config, facts, final_count(config, facts, steps))
    cost += evaluation_cost(config, facts, config.eval.count or 0)
    if is_suspect:
        cost += check_cost(config, facts, max(0, FULL_SAMPLES - (config.eval.count or 0)))
    return cost / step_cost(config, facts)


def review_steps(config: Config, facts: Facts) -> float:
    """The same for all of a run's previews, evaluations and checks."""
    assert config.steps
    preview, evaluation = config.preview, config.eval
    previews, evaluations = ((config.steps - 1) // every if every else 0 for every in (preview.every, evaluation.every))
    checks = len(list(check_steps(config, facts, config.steps)))
    cost = previews * preview_cost(config, facts, preview.count) + checks * check_cost(config, facts, QUICK_SAMPLES)
    cost += evaluations * evaluation_cost(config, facts, evaluation.count or 0)
    return cost / step_cost(config, facts) + closing_steps(config, facts, config.steps)


def with_intervals(config: Config, facts: Facts) -> Config:
    """As many previews and evaluations as fit their shares of the time."""
    assert config.steps
    steps, whole = config.steps, config.steps * step_cost(config, facts)
    per_image = evaluation_cost(config, facts, 256) / 256
    config = config.filled({"eval.count": int(min(256, max(16, EVALUATION_SHARE * whole / (10 * per_image))))})

    def interval(share: float, cost: float) -> int:
        times = min(MOST_REVIEWS, int(share * whole / max(cost, 1)))
        return math.ceil(steps / times / config.log.every) * config.log.every if times > 1 else 0

    return config.filled(
        {
            "preview.every": interval(PREVIEW_SHARE, preview_cost(config, facts, config.preview.count)),
            "eval.every": interval(EVALUATION_SHARE, evaluation_cost(config, facts, config.eval.count or 0)),
        }
    )


def steps_in_time(
    config: Config, facts: Facts, seconds_per_step: float, step: int = 0, seconds: float = 0, is_suspect: bool = False
) -> int:
    """The step that a budget in minutes will end at, with `seconds` of it spent at `step`. It leaves time to review."""
    assert config.minutes
    affordable = (60 * config.minutes - seconds) / seconds_per_step
    closing = closing_steps(config, facts, max(1, step + affordable), is_suspect)
    steps = max(step + affordable * (1 - PREVIEW_SHARE - EVALUATION_SHARE) - closing, (step + affordable) / 2)
    return math.ceil(min(max(steps, step + 1), steps_of_epochs(config, facts) or math.inf))
