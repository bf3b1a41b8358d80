"""A run's budget: what was asked for, and the steps that it was planned to take."""

import math

from trainer.config.flags import Options
from trainer.config.run import BUDGETS, Config
from trainer.config.sizing import Facts
from trainer.errors import UserError

PLANNED = "planned"
"""The key under which a run's config.yaml repeats its budget, so that an edit can be told from the rest."""
DEMO_MINUTES, USUAL_MINUTES, USUAL_IMAGES = 2.5, 15, 10_000
USEFUL_PASSES, FEWEST_STEPS = 2000, 5000


def asked_for(budget: Options) -> Options:
    """Without the steps, where they only follow from epochs or minutes. With both of those, the first to end counts."""
    return {unit: budget[unit] for unit in ("epochs", "minutes") if budget.get(unit)} or {"steps": budget.get("steps")}


def default_budget(config: Config, facts: Facts) -> Options:
    """More images earn more time. A fast machine stops before that, when further passes would mostly memorise."""
    assert config.batch
    if not config.data:
        minutes = DEMO_MINUTES
    elif config.regularize:
        minutes = round(USUAL_MINUTES * math.sqrt(max(1, facts.distinct_images / USUAL_IMAGES)))
    else:
        minutes = USUAL_MINUTES
    useful = max(USEFUL_PASSES * facts.distinct_images, FEWEST_STEPS * config.batch)
    return {"minutes": minutes, "epochs": math.ceil(useful / facts.images) if config.regularize else None}


def steps_of_epochs(config: Config, facts: Facts) -> int | None:
    assert config.batch
    return math.ceil(config.epochs * facts.images / config.batch) if config.epochs else None


def with_budget(config: Config, facts: Facts) -> Config:
    """For a new run. The steps of a budget in minutes stay open, until some have been timed."""
    if not any(config.budget.values()):
        return config.updated(default_budget(config, facts))
    if config.minutes:
        # With steps too, this is the config of a timed run, which is to be repeated and not timed again.
        return config.updated({"minutes": None, "epochs": None}) if config.steps else config
    steps = steps_of_epochs(config, facts)
    if steps and config.steps not in (None, steps):
        raise UserError(
            f"the config has two budgets: its {config.epochs:g} epochs are {steps} steps, not {config.steps}. "
            "Delete one of them"
        )
    return config.filled({"steps": steps})


def as_edited(options: Options, planned: Options) -> Options:
    """The budget of a run's config.yaml: the value that someone has edited, or else what the run was asked for."""
    edited = {unit: options[unit] for unit in BUDGETS if options.get(unit) not in (None, planned.get(unit))}
    if len(edited) > 1:
        raise UserError(f"give one budget, not {' and '.join(edited)}")
    if edited:
        return dict.fromkeys(BUDGETS) | edited
    return {"steps": None} if options.get("epochs") and not options.get("minutes") else {}
