"""Where a run stands in its folder, and whether this launch may take it on from there."""

import logging

from trainer.config.flags import flag, marked
from trainer.config.run import Config, Plan
from trainer.config.section import Mark
from trainer.errors import UserError
from trainer.run.request import differences
from trainer.storage.checkpoint import Checkpoint, newest_good, remove_partial
from trainer.storage.copy_history import records_of, sampling_name
from trainer.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def latest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    checkpoint = newest_good(folder.checkpoints, set_aside=True)
    if checkpoint is None and (step := folder.status().get("saved_step")):
        raise UserError(
            f"{folder.path} had reached step {step}, but its checkpoints are gone; restore them or change --out"
        )
    remove_partial(folder.checkpoints)
    return checkpoint


def check_same_run(config: Config, objective: str | None, checkpoint: Checkpoint, folder: RunFolder) -> None:
    if edited := differences(checkpoint.config, config.options()):
        raise UserError(f"{folder.config_file} no longer fits the checkpoint, where " + "; ".join(edited))
    if (trained := checkpoint.manifest.get("objective")) != objective:
        raise UserError(
            f"{folder.path} was trained with the objective {trained or 'Denoising'}, not {objective or 'Denoising'}. "
            "Continue it by `trainer.fit` with that objective, or pass --init with this run and a new --out"
        )


def is_finished(plan: Plan, step: int, folder: RunFolder) -> bool:
    """The last checkpoint is written before the last pictures, so only the status can vouch for those."""
    status = folder.status()
    is_wrapped_up = (status.get("state"), status.get("step")) == ("finished", step)
    if plan.steps is not None and step > plan.steps and not is_wrapped_up:
        raise UserError(f"{folder.path} is at step {step}, past a budget of {plan.steps} steps")
    return plan.steps is not None and step >= plan.steps and is_wrapped_up


def reopen(plan: Plan, step: int, folder: RunFolder) -> bool:
    """Takes a finished run back to before its last pictures and measurements, if their options have changed."""
    options, stored = plan.options(), (folder.read_config() or plan).options()
    changed = [flag(name) for name in marked(Config, Mark.WATCHING) if options[name] != stored[name]]
    last = records_of(folder.metrics()).get(step)
    if not changed and last and last.sampling not in (None, sampling_name(plan.sampling)):
        changed = [f"sampling options in {folder.config_file.name}"]
    if not changed:
        logger.info("%s is already finished, at step %d. A longer budget would continue it.", folder.path, step)
        return False
    logger.info("The run is finished. Its end is measured and drawn again, with the new %s.", ", ".join(changed))
    folder.update_status(state="running")
    folder.write_metrics(row for row in folder.metrics() if row["step"] < step)
    return True
