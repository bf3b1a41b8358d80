"""What a training command means for the folder that it names: a new run, a continued one, or a refusal."""

import os
from collections.abc import Container
from pathlib import Path

from trainer.config.flags import Options, flag, marked
from trainer.config.precedence import new_config, run_path
from trainer.config.run import BUDGETS, Config
from trainer.config.section import Mark
from trainer.errors import UserError
from trainer.storage.run_folder import RunFolder

PER_LAUNCH = marked(Config, Mark.EXECUTION, Mark.WATCHING, Mark.UNRECORDED)
MAY_CHANGE = (*PER_LAUNCH, *marked(Config, Mark.LOCATES, Mark.BUDGET))


def is_trial(config: Config) -> bool:
    """Whether the launch only tries the run out, in a scratch folder, and leaves nothing to continue."""
    return config.dry_run or config.self_test


def sweep_run_id() -> str | None:
    """The id that `wandb agent` gave to this run of a sweep, if it started this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def requested_folder(given: Options) -> RunFolder:
    """The runs of a W&B sweep share one command, so each gets a folder of its own inside the one that it names."""
    path, run_id = run_path(new_config(given)), sweep_run_id()
    return RunFolder(path / f"sweep-{run_id}" if run_id else path)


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


def settled_config(given: Options, folder: RunFolder) -> tuple[Config, bool]:
    """The config to train with, and whether it begins a new run."""
    folder.check_usable()
    stored, status = folder.read_config(), folder.status()
    has_progress = bool(status.get("saved_step")) or any(folder.checkpoints.glob("step_*"))
    if stored and has_progress and (found := differences(stored, given)):
        listed = "".join(f"\n  {difference}" for difference in found)
        raise UserError(f"{folder.path} holds another run; choose another --out. There:{listed}")
    if has_progress and not stored:
        raise UserError(f"{folder.config_file} is missing; the `config` in any checkpoint's manifest.json is a copy")
    # A run that never saved has nothing to lose. After a failure, leaving a bad option out must remove it too.
    is_retried = status.get("state") == "failed" and "data" in given
    is_changed = not stored or is_retried or bool(differences(stored, given, PER_LAUNCH))
    is_new = is_changed and not has_progress
    if stored and not is_new:
        # Recipes and rules play no part, so new defaults alter no old run.
        changes = {name: value for name, value in given.items() if value is not None and name not in (*BUDGETS, "init")}
        config = stored.updated(changes)
    else:
        config = new_config(given)
    # Whoever names a network in this very command wants it imported.
    config = config.updated({"trust_code": config.trust_code or bool(given.get("model.target"))})
    check_batch(config, int(os.environ.get("WORLD_SIZE", 1)))
    check_launch(config)
    return config, is_new


def check_batch(config: Config, ranks: int) -> None:
    passes = config.accumulate or 1
    if config.batch and config.batch % (parts := ranks * passes):
        raise UserError(
            f"--batch {config.batch} cannot be split evenly over {ranks} ranks × --accumulate {passes}; "
            f"it must be a multiple of {parts}"
        )


def check_launch(config: Config) -> None:
    if config.model.autoencoder and config.channels != 3:
        raise UserError("an autoencoder takes colour images, so --dataset.channels must be 3")
    if config.dry_run + config.self_test + bool(config.profile) > 1:
        raise UserError("give only one of --dry-run, --self-test and --profile")
