"""Dividing a run's time between steps, previews and evaluations, by the costs that costs.py gives."""

import math
import sys
from bisect import bisect_right
from collections.abc import Iterator
from itertools import count, takewhile

from trainer.config.run import Plan
from trainer.config.training import FEWEST_TO_SCORE
from trainer.planning.costs import (
    check_cost,
    evaluation_cost,
    gpu_overhead,
    preview_cost,
    quality_cost,
    scoring_cost,
    search_cost,
    setup_cost,
    step_cost,
)
from trainer.planning.sizing import Workload, steps_of_epochs
from trainer.sampling.conditions import takes_guidance
from trainer.storage.copy_tally import PROVING_SAMPLES

PREVIEW_SHARE, EVALUATION_SHARE, MOST_REVIEWS = 0.015, 0.0175, 25
FINAL_PREVIEW_SHARE, FINAL_COUNTS = 0.03, (32, 24, 16, 8)
FIRST_CHECK_STEP, CHECK_SPACING = 64, 2**0.5
CHECK_SAMPLES = PROVING_SAMPLES
CHECK_SHARE, OVERRUN_SHARE = 0.2, 0.025
ROUTINE_SHARE, LAST_CHECK_SHARE = 0.015, 0.1  # of the steps so far, to clear each class by its own samples
QUALITY_SHARE, MOST_QUALITY_CHECKS = 0.03, 10
QUALITY_PLANS = (1024, 4), (512, 4), (256, 4), (128, 3), (64, 2), (32, 1)  # samples, if they fit so many times
TUNING_SHARE, TUNING_COUNTS, FEWEST_IMAGES_TO_TUNE = 0.03, (1024, 512, 256), 100
# On a GPU, the host's work on a preview or an evaluation can outlast a step: the save, the pictures and the report.
PREVIEW_SECONDS, EVALUATION_SECONDS = 0.1, 0.3


def safe_steps(config: Plan, workload: Workload) -> float:
    return workload.safe_passes * workload.images / workload.repeats / config.batch


def check_steps(config: Plan, workload: Workload, until: float) -> Iterator[int]:
    """When a run looks for copying. Memorising grows with the logarithm of the passes, and the budget has no say."""
    first = max(FIRST_CHECK_STEP, safe_steps(config, workload))
    steps = (round(first * CHECK_SPACING**index) for index in count())
    return takewhile(lambda step: config.regularize and step <= until, steps)


def ends_with_check(config: Plan, workload: Workload, steps: int) -> bool:
    """Even a run that is not protected must not end on the word of a few samples."""
    return (config.regularize or config.eval.count != 0) and steps >= safe_steps(config, workload)


def samples_in_steps(config: Plan, workload: Workload, steps: float) -> int:
    """How many more a check can draw in the time of so many steps."""
    return CHECK_SAMPLES * int(steps * step_cost(config, workload) / check_cost(config, workload, CHECK_SAMPLES))


def last_check_samples(config: Plan, workload: Workload, steps: float) -> int:
    """Those that a budget sets aside for clearing each class of the last checkpoint, beyond the first round."""
    return min(
        CHECK_SAMPLES * max(0, workload.classes - 1), samples_in_steps(config, workload, LAST_CHECK_SHARE * steps)
    )


def further_check_samples(config: Plan, workload: Workload, step: int, is_routine: bool) -> int:
    """A checkpoint that is not cleared is lost to the user, which is worth some time, if the budget has it left.

    A routine check only has classes left that show no sign of copying.
    """
    steps = (ROUTINE_SHARE if is_routine else CHECK_SHARE) * step
    if config.minutes and config.steps:
        steps = min(steps, OVERRUN_SHARE * step + (config.steps - step) / 2)
    set_aside = last_check_samples(config, workload, step) if step == config.steps else 0
    return set_aside + samples_in_steps(config, workload, steps)


def quality_plan(config: Plan, workload: Workload, steps: float) -> tuple[int, int]:
    """How many samples a run of so many steps scores, and how many times at most."""
    options = config.eval
    if options.quality == 0 or options.count == 0 or workload.distinct_images < FEWEST_TO_SCORE:
        return 0, 0
    if options.quality:
        return options.quality, sys.maxsize
    allowed = QUALITY_SHARE * steps * step_cost(config, workload)

    def times(count: int) -> int:
        return int((allowed - setup_cost(config, workload, count)) / quality_cost(config, workload, count))

    fitting = (count for count, fewest in QUALITY_PLANS if times(count) >= fewest)
    return next(((count, min(times(count), MOST_QUALITY_CHECKS)) for count in fitting), (0, 0))


def quality_steps(config: Plan, workload: Workload, steps: int) -> list[int]:
    """When a run of so many steps scores its samples: at some of its evaluations, evenly spread, and at its end."""
    _, times = quality_plan(config, workload, steps)
    if times and config.eval.quality:
        period = config.eval.every or steps
        return sorted({*range(period, steps, period), *check_steps(config, workload, steps), steps})
    if times < 2 or config.eval.every == 0:
        return [steps] if times else []
    every = config.eval.every or 1  # while a budget in minutes is still being timed
    period = every * math.ceil(steps / times / every)
    return [*range(period, steps - period // 4, period), steps]


def remaining_quality_cost(config: Plan, workload: Workload, steps: int, since: int) -> float:
    count, _ = quality_plan(config, workload, steps)
    due = quality_steps(config, workload, steps)
    setup = setup_cost(config, workload, count) if due and due[0] > since else 0
    return setup + sum(step > since for step in due) * quality_cost(config, workload, count)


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
        "guidance": sampling.guidance > 1 and takes_guidance(config, workload.classes),
        "sigma_min": sampling.sigma_min and diffusion.process in ("wiener", "edm"),
        "ema_length": sampling.ema_length != 0,
    }
    return [name for name in has_effect if has_effect[name] and name in config.eval.tune]


def tuning_cost(config: Plan, workload: Workload, steps: float, names: list[str], count: int) -> float:
    if not count:
        return 0
    each = preview_cost(config, workload, count) + scoring_cost(config, workload, count)
    if steps >= safe_steps(config, workload):
        each += search_cost(config, workload, count)
    return setup_cost(config, workload, count) + (1 + 2 * len(names)) * each


def tuning_plan(config: Plan, workload: Workload, steps: float) -> tuple[list[str], int]:
    """The options that a run of so many steps tries at its end, and the samples for each setting; 0 if too few."""
    if workload.distinct_images < FEWEST_IMAGES_TO_TUNE:
        return [], 0
    names, allowed = tunable(config, workload), TUNING_SHARE * steps * step_cost(config, workload)
    plans = [(names, count) for count in TUNING_COUNTS]
    plans += [([name for name in names if name != "ema_length"], TUNING_COUNTS[-1])]  # rather than none
    return next((plan for plan in plans if plan[0] and tuning_cost(config, workload, steps, *plan) <= allowed), ([], 0))


def closing_steps(config: Plan, workload: Workload, steps: int, since: int = 0) -> float:
    """How many steps would take as long as the checks and scores after `since`, and all that ends so many."""
    checks = sum(step > since for step in check_steps(config, workload, steps))
    if ends_with_check(config, workload, steps):
        checks += 1 + last_check_samples(config, workload, steps) // CHECK_SAMPLES
    cost = 0 if config.condition.takes_image else checks * check_cost(config, workload, CHECK_SAMPLES)
    cost += remaining_quality_cost(config, workload, steps, since)
    cost += evaluation_cost(config, workload, config.eval.count or 0)
    cost += tuning_cost(config, workload, steps, *tuning_plan(config, workload, steps))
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

    def interval(share: float, cost: float, seconds: float) -> int:
        times = min(MOST_REVIEWS, int(share * whole / max(cost + gpu_overhead(config, workload, seconds), 1)))
        return math.ceil(steps / times / config.log.every) * config.log.every if times > 1 else 0

    return config.filled(
        {
            "preview.every": interval(
                PREVIEW_SHARE, preview_cost(config, workload, config.preview.count), PREVIEW_SECONDS
            ),
            "eval.every": interval(
                EVALUATION_SHARE, evaluation_cost(config, workload, config.eval.count or 0), EVALUATION_SECONDS
            ),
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
