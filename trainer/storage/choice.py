"""Which of a run's checkpoints is handed out, and what is said about it."""

import logging

from trainer.errors import UserError
from trainer.storage.checkpoint import Checkpoint, DamagedError, newest_good, published
from trainer.storage.copy_history import COPY_LIMIT, SAFE_PASSES, CopyHistory
from trainer.storage.run_folder import RunFolder
from trainer.storage.saved_model import SavedModel

logger = logging.getLogger(__name__)


def newest_checkpoint(run: RunFolder) -> Checkpoint:
    if checkpoint := newest_good(run.checkpoints):
        return checkpoint
    raise UserError(f"{run.path} has no checkpoint yet")


def best_checkpoint(run: RunFolder) -> Checkpoint:
    checkpoints = published(run.checkpoints)
    if (step := run.best_step(among=checkpoints)) is None:
        raise UserError(f"no checkpoint of {run.path} has a held-out error, so none is known to be best")
    return Checkpoint.verified(checkpoints[step])


def default_checkpoint(run: RunFolder) -> Checkpoint:
    """The newest that does not copy. Without --regularize, simply the newest."""
    newest = newest_checkpoint(run)
    config, history = newest.config, CopyHistory.of(run, newest.config.sampling)
    paths = {step: path for step, path in published(run.checkpoints).items() if step <= newest.step}
    while config.regularize and (step := history.choice(paths)) and step != newest.step:
        try:
            return Checkpoint.verified(paths.pop(step))
        except DamagedError as error:
            logger.warning("Damaged checkpoint: %s. Skipped.", error)
    return newest


def copying_at(history: CopyHistory, step: int) -> str:
    if record := history.records.get(step):
        other = " They were drawn with other options." if record.sampling not in (None, history.sampling) else ""
        return f"At step {step}, {record}.{other}"
    if step < history.safe_steps:
        return f"By step {step} it had made fewer than {SAFE_PASSES} passes over its images, too few to memorise them."
    return f"Copying was not measured at step {step}."


def announce(model: SavedModel) -> None:
    """Names the model. What the user might not expect is a warning, which a Python caller sees by default too."""
    if model.run is None:
        logger.info("Using %s", model.origin)
        return
    history, steps = CopyHistory.of(model.run, model.config.sampling), list(published(model.run.checkpoints))
    newest, surprises = max(steps, default=model.step), []
    if not history.is_cleared(model.step):
        if cleared := [step for step in steps if history.is_cleared(step)]:
            surprises += [f"It is not known to have under {COPY_LIMIT:.0%} copies; step {max(cleared)} is."]
        else:
            surprises += [f"No checkpoint of this run is known to have under {COPY_LIMIT:.0%} copies."]
    if newest != model.step and not history.is_acceptable(newest):
        surprises += [f"The newest is not cleared of copying. {copying_at(history, newest)} --newest takes it."]
    sentences = " ".join([copying_at(history, model.step), *surprises])
    logger.log(logging.WARNING if surprises else logging.INFO, "Using %s\n%s", model.origin, sentences)
