"""Which options may change when a run is continued."""

from collections.abc import Container
from pathlib import Path

from trainer.config.flags import Options, flag, marked
from trainer.config.run import BUDGETS, Config
from trainer.config.section import Mark

PER_LAUNCH = marked(Config, Mark.EXECUTION, Mark.WATCHING, Mark.UNRECORDED)
MAY_CHANGE = (*PER_LAUNCH, *marked(Config, Mark.LOCATES, Mark.BUDGET))


def differences(stored: Config, given: Options, harmless: Container[str] = MAY_CHANGE) -> list[str]:
    """The given options that would make this another model or another run."""
    current = stored.options()
    return [
        f"{flag(name)} is {current[name]}, not {value}"
        for name, value in given.items()
        if value is not None
        and value != current[name]
        and name not in harmless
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
