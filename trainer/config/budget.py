"""Telling the budget that was asked for from the steps that it came to."""

from trainer.config.flags import Options
from trainer.config.run import BUDGETS
from trainer.errors import UserError


def asked_for(budget: Options) -> Options:
    """Without the steps, where they only follow from epochs or minutes. With both of those, the first to end counts."""
    return {unit: budget[unit] for unit in ("epochs", "minutes") if budget.get(unit)} or {"steps": budget.get("steps")}


def as_edited(options: Options, planned: Options) -> Options:
    """The budget of a run's config.yaml: the value that someone has edited, or else what the run was asked for."""
    edited = {unit: options[unit] for unit in BUDGETS if options.get(unit) not in (None, planned.get(unit))}
    if len(edited) > 1:
        raise UserError(f"give one budget, not {' and '.join(edited)}")
    if edited:
        return dict.fromkeys(BUDGETS) | edited
    return {"steps": None} if options.get("epochs") and not options.get("minutes") else {}
