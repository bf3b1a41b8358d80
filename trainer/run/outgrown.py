"""A longer budget keeps the run's network. This says when a new run would do better, and how to start it."""

import json
import shlex

from trainer.config.flags import Options, flag, marked
from trainer.config.precedence import asked_for, new_config, run_path
from trainer.config.run import BUDGETS, Config, Plan
from trainer.config.section import Mark
from trainer.planning.sizing import Workload, flops_per_image, with_network_size
from trainer.text import printable

SIZES = ("model.widths", "model.depth", "model.attended")
# With less to go, starting over would cost more than a larger network gains.
LEAST_EXTENSION = 3
# Of the options that have no default, these do not follow from the budget.
KEPT = ("data", "held_out", "size", "batch", "accumulate", "dataset.", "model.patch", "model.autoencoder", "wandb.")
LEFT_OUT = (*BUDGETS, *marked(Config, Mark.UNRECORDED), "precision")


def advice_on_size(plan: Plan, step: int, workload: Workload) -> str | None:
    recipe = new_config({"recipe": plan.recipe})
    is_sized_by_rule = not (plan.init or plan.model.target or recipe.model.widths)
    if not (is_sized_by_rule and plan.steps and plan.steps >= LEAST_EXTENSION * step):
        return None
    budget = dict([asked_for(plan.budget).popitem()])
    fresh = with_network_size(Config.stored(plan.recorded()).updated(dict.fromkeys(SIZES + BUDGETS) | budget), workload)
    if flops_per_image(fresh, workload) <= flops_per_image(plan, workload):
        return None
    ours, theirs = (as_argument(each.model.widths) for each in (plan, fresh))
    how = f"run:\n  {command(own_options(plan, recipe) | budget | {'out': f'{run_path(plan)}-larger'}, workload.ranks)}"
    if (plan.data or "").endswith("@python"):
        how = "call `fit` with another `out`."
    return (
        f"This run keeps its network, of widths {ours}. This budget earns a larger one, of {theirs}, which is likely "
        f"to give better samples. To train that from the start, {how}"
    )


def own_options(plan: Plan, recipe: Config) -> Options:
    """Those that differ from the recipe's, without what a new run derives anew."""
    defaults = recipe.options() | {"recipe": "default"}
    return {
        name: value
        for name, value in plan.options().items()
        if value not in (None, defaults[name])
        and name not in LEFT_OUT
        and (defaults[name] is not None or name.startswith(KEPT))
    }


def command(options: Options, ranks: int) -> str:
    program = "imago train" if ranks == 1 else "accelerate launch -m trainer.train"
    arguments = [word for name, value in options.items() for word in (flag(name), as_argument(value))]
    return f"{program} {printable(shlex.join(arguments))}"


def as_argument(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, dict) else str(value)
