"""Dividing a run's time between steps, previews and evaluations.

Costs are counted in passes of the network over one image. A training step takes three for each image of a rank.
"""

import math
import sys
from bisect import bisect_right
from collections.abc import Iterator
from itertools import count, takewhile

from trainer.config.flags import Options
from trainer.config.run import Plan
from trainer.evaluation.features import dinov2_side
from trainer.planning.sizing import Workload, flops_per_image, step_seconds, steps_of_epochs
from trainer.sampling.pipeline import sampling_batch
from trainer.storage.copy_history import SAFE_PASSES

PREVIEW_SHARE, EVALUATION_SHARE, MOST_REVIEWS = 0.015, 0.0175, 25
FINAL_PREVIEW_SHARE, FINAL_COUNTS = 0.03, (32, 24, 16, 8)
FIRST_CHECK_STEP, CHECK_SPACING = 64, 2**0.5
CHECK_SAMPLES, MOST_SAMPLES = 192, 960  # with no copy among the first, the rate is shown to be under the limit
CHECK_SHARE, OVERRUN_SHARE, MOST_CHECK_STEPS = 0.2, 0.025, 50
ERROR_CALLS = 3 * 6  # three sets of weights or images, at six noise levels
TUNING_SHARE, TUNING_COUNTS, FEWEST_IMAGES_TO_TUNE = 0.03, (1024, 512, 256), 100
DINOV2_LOADING_SECONDS = 5
DINOV2_FLOPS = {112: 7e9, 224: 28e9}  # by its side, and weighted for running in fp32
GUIDED_SHARE = 0.6  # of a sampler's steps
DECODER_FLOPS_PER_PIXEL = 1e7  # of Stable Diffusion's autoencoder


def step_cost(config: Plan, workload: Workload) -> float:
    return 3 * config.batch / workload.ranks


def passes_per_call(config: Plan, workload: Workload, count: int) -> float:
    """On a GPU an eager call is never quick, however small."""
    return max(count, step_cost(config, workload) / 2) if workload.on_gpu and count else count


def largest_share(workload: Workload, count: int) -> int:
    """Of so many samples, which ranks take in whole batches."""
    size = sampling_batch("cuda" if workload.on_gpu else "cpu", workload.shape)
    rounds, rest = divmod(count, size * workload.ranks)
    return rounds * size + min(size, rest)


def preview_cost(config: Plan, workload: Workload, count: int) -> float:
    sampling, count = config.sampling, largest_share(workload, count)
    passes = 1 + (workload.classes > 0 and sampling.guidance != 1) + GUIDED_SHARE * (sampling.autoguidance != 1)
    calls = sampling.steps * passes * (1 + (sampling.sampler == "heun"))
    decoding = DECODER_FLOPS_PER_PIXEL * math.prod(config.image_size) if config.model.autoencoder else 0
    return calls * passes_per_call(config, workload, count) + count * decoding / (flops_per_image(config, workload) / 3)


def check_sampling(config: Plan) -> Options:
    """Copies are sought in what users will draw, since fewer steps hide half of them. Only a slow sampler gives way."""
    return {"sampler": "dpmpp-2m-sde", "steps": 24} if config.sampling.steps > MOST_CHECK_STEPS else {}


def check_cost(config: Plan, workload: Workload, count: int) -> float:
    return preview_cost(config.with_sampling(check_sampling(config)), workload, count)


def safe_steps(config: Plan, workload: Workload) -> float:
    return SAFE_PASSES * workload.images / workload.repeats / config.batch


def check_steps(config: Plan, workload: Workload, until: float) -> Iterator[int]:
    """When a run looks for copying. Memorising grows with the logarithm of the passes, and the budget has no say."""
    first = max(FIRST_CHECK_STEP, safe_steps(config, workload))
    steps = (round(first * CHECK_SPACING**index) for index in count())
    return takewhile(lambda step: config.regularize and step <= until, steps)


def most_check_samples(config: Plan, workload: Workload, step: int) -> int:
    """A checkpoint that is not cleared is lost to the user, which is worth some time, if the budget has it left."""
    steps = CHECK_SHARE * step
    if config.minutes and config.steps:
        steps = min(steps, OVERRUN_SHARE * step + (config.steps - step) / 2)
    further = steps * step_cost(config, workload) / check_cost(config, workload, CHECK_SAMPLES)
    return min(MOST_SAMPLES, CHECK_SAMPLES * (1 + int(further)))


def final_count(config: Plan, workload: Workload, steps: float) -> int:
    """Samples in the grid at the end of a run of so many steps."""
    allowed = FINAL_PREVIEW_SHARE * steps * step_cost(config, workload)
    fitting = next(
        (count for count in FINAL_COUNTS if preview_cost(config, workload, count) <= allowed), FINAL_COUNTS[-1]
    )
    return fitting if config.preview.final is None else config.preview.final


def tunable(config: Plan, workload: Workload) -> list[str]:
    """Those of `eval.tune` that have an effect on this model."""
    sampling, diffusion = config.sampling, config.diffusion
    has_effect = {
        "autoguidance": sampling.autoguidance != 1,
        "guidance": sampling.guidance > 1 and workload.classes and diffusion.label_dropout,
        "sigma_min": sampling.sigma_min and diffusion.process in ("wiener", "edm"),
    }
    return [name for name in has_effect if has_effect[name] and name in config.eval.tune]


def tuning_cost(config: Plan, workload: Workload, count: int) -> float:
    if not count:
        return 0
    loading = DINOV2_LOADING_SECONDS / step_seconds(config, workload) * step_cost(config, workload)
    features = count * DINOV2_FLOPS[dinov2_side(config.image_size)] / (flops_per_image(config, workload) / 3)
    trials = 1 + 2 * len(tunable(config, workload))
    return loading + features + trials * (preview_cost(config, workload, count) + features)


def tuning_count(config: Plan, workload: Workload, steps: float) -> int:
    """Samples for each setting that a run of so many steps tries at its end; 0 if too few to tell them apart."""
    if not tunable(config, workload) or workload.distinct_images < FEWEST_IMAGES_TO_TUNE:
        return 0
    allowed = TUNING_SHARE * steps * step_cost(config, workload)
    return next((count for count in TUNING_COUNTS if tuning_cost(config, workload, count) <= allowed), 0)


def evaluation_cost(config: Plan, workload: Workload, count: int) -> float:
    error_calls = math.ceil(ERROR_CALLS / workload.ranks)
    return check_cost(config, workload, count) + error_calls * passes_per_call(config, workload, count)


def closing_steps(config: Plan, workload: Workload, steps: float, since: int = 0) -> float:
    """How many steps would take as long as the checks after `since`, and all that is done at the end of so many."""
    checks = sum(step > since for step in check_steps(config, workload, steps))
    checks += config.regularize and steps >= safe_steps(config, workload)
    cost = checks * check_cost(config, workload, CHECK_SAMPLES) + evaluation_cost(
        config, workload, config.eval.count or 0
    )
    cost += tuning_cost(config, workload, tuning_count(config, workload, steps))
    return (cost + preview_cost(config, workload, final_count(config, workload, steps))) / step_cost(config, workload)


def review_steps(config: Plan, workload: Workload) -> float:
    """The same for all of a run's previews, evaluations and checks."""
    assert config.steps
    preview, evaluation = config.preview, config.eval
    previews, evaluations = ((config.steps - 1) // every if every else 0 for every in (preview.every, evaluation.every))
    cost = previews * preview_cost(config, workload, preview.count)
    cost += evaluations * evaluation_cost(config, workload, evaluation.count or 0)
    return cost / step_cost(config, workload) + closing_steps(config, workload, config.steps)


def with_intervals(config: Plan, workload: Workload) -> Plan:
    """As many previews and evaluations as fit their shares of the time."""
    assert config.steps
    steps, whole = config.steps, config.steps * step_cost(config, workload)
    per_image = evaluation_cost(config, workload, 256) / 256
    config = config.filled({"eval.count": int(min(256, max(16, EVALUATION_SHARE * whole / (10 * per_image))))})

    def interval(share: float, cost: float) -> int:
        times = min(MOST_REVIEWS, int(share * whole / max(cost, 1)))
        return math.ceil(steps / times / config.log.every) * config.log.every if times > 1 else 0

    return config.filled(
        {
            "preview.every": interval(PREVIEW_SHARE, preview_cost(config, workload, config.preview.count)),
            "eval.every": interval(EVALUATION_SHARE, evaluation_cost(config, workload, config.eval.count or 0)),
        }
    )


def steps_in_time(config: Plan, workload: Workload, seconds_per_step: float, step: int = 0, seconds: float = 0) -> int:
    """The step that a budget in minutes will end at, with `seconds` of it spent at `step`. It leaves time to review."""
    assert config.minutes
    affordable = (60 * config.minutes - seconds) / seconds_per_step
    end = step + affordable * (1 - PREVIEW_SHARE - EVALUATION_SHARE)
    # The latest last step that leaves time for what is due by then.
    ends = range(math.ceil(max(step + 1, (step + affordable) / 2)), math.ceil(end) + 1)
    fitting = bisect_right(ends, end, key=lambda last: last + closing_steps(config, workload, last, since=step))
    return min(ends.start + max(0, fitting - 1), steps_of_epochs(config, workload) or sys.maxsize)
