"""Which options may change when a run is continued."""

import math
from pathlib import Path

from trainer.config.flags import Options, flag
from trainer.config.pacing import with_intervals
from trainer.config.run import BUDGETS, UNRECORDED, Config
from trainer.config.sizing import Facts

# Outside inputs are compared by content, not by the options that locate them.
LOCATING = ("data", "dataset.name", "dataset.split", "dataset.revision", "init", "model.autoencoder")
EXECUTION = ("precision", "accumulate", "compile", "cuda_graphs", "compress_gradients", "deterministic")
PER_LAUNCH = (*UNRECORDED, *EXECUTION, "model.checkpointing")
WATCHING = ("sampling.", "checkpoint.", "log.", "preview.", "eval.", "stop.", "wandb.")
HARMLESS = (*LOCATING, *PER_LAUNCH, *WATCHING, "optimizer.warmup_from")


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
    kept = (*BUDGETS, "init", "optimizer.warmup_from")
    return stored.updated({name: value for name, value in given.items() if value is not None and name not in kept})


def rebudgeted(config: Config, given: Options, step: int, facts: Facts) -> Config:
    """Applies a changed budget to a run that has reached `step`."""
    assert config.batch
    unit = next((name for name in BUDGETS if given.get(name)), None)
    if unit is None or given[unit] == getattr(config, unit):
        return config
    amount = given[unit]
    if unit == "minutes":
        steps = round(config.steps * amount / config.minutes) if config.steps and config.minutes else None
    else:
        steps = amount if unit == "steps" else math.ceil(amount * facts.images / config.batch)
    budget = dict.fromkeys(BUDGETS) | {unit: amount, "steps": steps}
    is_longer = config.steps and (steps is None or steps > config.steps)
    has_decayed = config.steps and config.optimizer.decay and step > (1 - config.optimizer.decay) * config.steps
    if is_longer and has_decayed:
        budget["optimizer.warmup_from"] = step
    # A run that was too short for previews or evaluations may now have room for them.
    never = [name for name in ("preview.every", "eval.every") if name not in given and config.options()[name] == 0]
    config = config.updated(budget | dict.fromkeys(never))
    return with_intervals(config, facts) if steps else config
