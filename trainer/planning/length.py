"""How long a run is: its budget when it has none, and the steps of one that it is given."""

import math

from trainer.config.flags import Options
from trainer.config.precedence import asked_for
from trainer.config.run import BUDGETS, Config, Plan
from trainer.errors import UserError
from trainer.planning.pacing import with_intervals
from trainer.planning.sizing import Workload, steps_of_epochs

DEMO_MINUTES, USUAL_MINUTES, USUAL_IMAGES = 2.5, 15, 10_000
USEFUL_PASSES, FEWEST_STEPS = 2000, 5000


def default_budget(config: Config, workload: Workload) -> Options:
    """More images earn more time. A fast machine stops before that, when further passes would mostly memorise."""
    assert config.batch
    if not config.data:
        minutes = DEMO_MINUTES
    elif config.regularize:
        minutes = round(USUAL_MINUTES * math.sqrt(max(1, workload.distinct_images / USUAL_IMAGES)))
    else:
        minutes = USUAL_MINUTES
    useful = max(USEFUL_PASSES * workload.distinct_images, FEWEST_STEPS * config.batch)
    return {"minutes": minutes, "epochs": math.ceil(useful / workload.images) if config.regularize else None}


def with_budget(config: Config, workload: Workload) -> Config:
    """For a new run. The steps of a budget in minutes stay open, until some have been timed."""
    if not any(config.budget.values()):
        return config.updated(default_budget(config, workload))
    if config.minutes:
        # With steps too, this is the config of a timed run, which is to be repeated and not timed again.
        return config.updated({"minutes": None, "epochs": None}) if config.steps else config
    steps = steps_of_epochs(config, workload)
    if steps and config.steps not in (None, steps):
        raise UserError(
            f"the config has two budgets: its {config.epochs:g} epochs are {steps} steps, not {config.steps}. "
            "Delete one of them"
        )
    return config.filled({"steps": steps})


def changed_budget(asked: Options, saved: Config, is_replanned: bool) -> Options | None:
    """None if the budget is still the checkpoint's. Other steps are no request where the run has moved them itself."""
    if asked_for(asked) != asked_for(saved.budget):
        return asked_for(asked)
    is_edited = asked["steps"] and saved.steps and asked["steps"] != saved.steps
    return {"steps": asked["steps"]} if is_edited and not is_replanned else None


def rebudgeted(
    config: Plan, given: Options, saved: Config, step: int, seconds: float | None, workload: Workload
) -> Plan:
    """Applies the budget of the command, or else of config.yaml, to a checkpoint with the config `saved`.

    `seconds` is the time that its `step` steps took, which format 1 does not record.
    """
    asked = {unit: given.get(unit) for unit in BUDGETS}
    if asked["steps"] and "steps" in asked_for(saved.budget):
        asked |= {"epochs": None, "minutes": None}  # the config of a timed run, which this one repeats
    is_replanned = bool(saved.minutes) and seconds is not None
    if not (budget := changed_budget(asked if any(asked.values()) else config.budget, saved, is_replanned)):
        config = config.updated(saved.budget)
        return config if config.minutes else config.filled({"steps": steps_of_epochs(config, workload)})
    config = config.updated(dict.fromkeys(BUDGETS) | budget)
    if not config.minutes:
        steps = config.steps or steps_of_epochs(config, workload)
    elif seconds:
        steps = math.ceil(step * 60 * config.minutes / seconds)
    else:
        steps = round(saved.steps * config.minutes / saved.minutes) if saved.steps and saved.minutes else None
    # A run that was too short for previews or evaluations may now have room for them.
    never = [name for name in ("preview.every", "eval.every") if name not in given and config.options()[name] == 0]
    config = config.updated({"steps": steps} | dict.fromkeys(never))
    return with_intervals(config, workload) if steps else config
