"""Which options may change when a run is continued."""

import math
from pathlib import Path

from trainer.config.budget import asked_for, steps_of_epochs
from trainer.config.flags import Options, flag
from trainer.config.pacing import with_intervals
from trainer.config.run import BUDGETS, UNRECORDED, Config
from trainer.config.sizing import Facts

# Outside inputs are compared by content, not by the options that locate them.
LOCATING = ("data", "dataset.name", "dataset.split", "dataset.revision", "init", "model.autoencoder")
EXECUTION = ("precision", "accumulate", "compile", "cuda_graphs", "compress_gradients", "deterministic")
PER_LAUNCH = (*UNRECORDED, *EXECUTION, "model.checkpointing")
WATCHING = ("sampling.", "checkpoint.", "log.", "preview.", "eval.", "stop.", "wandb.")
HARMLESS = (*LOCATING, *PER_LAUNCH, *WATCHING)


def differences(stored: Config, given: Options, harmless: tuple[str, ...] = HARMLESS + BUDGETS) -> list[str]:
    """The given options that would make this another model or another run."""
    current = stored.options()
    return [
        f"{flag(name)} is {current[name]}, not {value}"
        for name, value in given.items()
        if value is not None
        and value != current[name]
        and not any(name == free or (free.endswith(".") and name.startswith(free)) for free in harmless)
        and not has_only_moved(name, current[name], value)
    ]


def has_only_moved(name: str, before: object, after: object) -> bool:
    """Held-out images are compared by content later. A model has moved if its folder is gone and its name is kept."""
    if not (isinstance(before, str) and isinstance(after, str)):
        return False
    has_left = Path(before).is_absolute() and not Path(before).exists() and Path(before).name == Path(after).name
    return name == "held_out" or (name in ("init", "model.autoencoder") and has_left)


def continued(stored: Config, given: Options) -> Config:
    """The stored config with the harmless changes. Recipes and rules play no part, so new defaults alter no old run."""
    kept = (*BUDGETS, "init")
    return stored.updated({name: value for name, value in given.items() if value is not None and name not in kept})


def changed_budget(asked: Options, saved: Config, is_replanned: bool) -> Options | None:
    """None if the budget is still the checkpoint's. Other steps are no request where the run has moved them itself."""
    own = asked_for(saved.budget)
    if asked_for(asked) != own and not ("steps" in own and asked["steps"]):
        return asked_for(asked)
    is_edited = asked["steps"] and saved.steps and asked["steps"] != saved.steps
    return {"steps": asked["steps"]} if is_edited and not is_replanned else None


def rebudgeted(config: Config, given: Options, saved: Config, step: int, seconds: float | None, facts: Facts) -> Config:
    """Applies the budget of the command, or else of config.yaml, to a checkpoint with the config `saved`.

    `seconds` is the time that its `step` steps took, which format 1 does not record.
    """
    asked = {unit: given.get(unit) for unit in BUDGETS}
    is_replanned = bool(saved.minutes) and seconds is not None
    if not (budget := changed_budget(asked if any(asked.values()) else config.budget, saved, is_replanned)):
        config = config.updated(saved.budget)
        return config if config.minutes else config.filled({"steps": steps_of_epochs(config, facts)})
    config = config.updated(dict.fromkeys(BUDGETS) | budget)
    if not config.minutes:
        steps = config.steps or steps_of_epochs(config, facts)
    elif seconds:
        steps = math.ceil(step * 60 * config.minutes / seconds)
    else:
        steps = round(saved.steps * config.minutes / saved.minutes) if saved.steps and saved.minutes else None
    # A run that was too short for previews or evaluations may now have room for them.
    never = [name for name in ("preview.every", "eval.every") if name not in given and config.options()[name] == 0]
    config = config.updated({"steps": steps} | dict.fromkeys(never))
    return with_intervals(config, facts) if steps else config
