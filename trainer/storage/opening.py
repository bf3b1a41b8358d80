"""Finds the model in whatever the user points at: a run, a checkpoint, an export or a diffusers pipeline."""

import logging
from dataclasses import replace
from pathlib import Path

from trainer.config.flags import Options
from trainer.errors import UserError
from trainer.storage import diffusers_format, export
from trainer.storage.averages import synthesized, tracked_lengths
from trainer.storage.best import best_step
from trainer.storage.checkpoint import MANIFEST, Checkpoint, DamagedError, newest_good, published
from trainer.storage.copy_evidence import CopyEvidence, history_of
from trainer.storage.copy_history import CopyHistory, copying_in_scores, sampling_name
from trainer.storage.copy_tally import COPY_LIMIT
from trainer.storage.hub_models import fetch
from trainer.storage.run_folder import RunFolder, tuned_options
from trainer.storage.safe_steps import SAFE_PASSES
from trainer.storage.saved_model import SavedModel

logger = logging.getLogger(__name__)


def holds_images(path: Path) -> bool:
    """Any path that exists and is no run, checkpoint, export or pipeline is taken for images."""
    markers = (MANIFEST, export.WEIGHTS, export.ONNX_ABOUT, diffusers_format.INDEX)
    return path.exists() and not RunFolder(path).is_run() and not any((path / name).exists() for name in markers)


def open_model(source: str, best: bool = False, newest: bool = False) -> SavedModel:
    path, _ = fetch(source)
    run = RunFolder(path)
    if best and newest:
        raise UserError("give only one of --best and --newest")
    if run.is_run():
        model = from_checkpoint(best_checkpoint(run) if best else default_checkpoint(run, may_copy=newest))
        # The sampling options may have been changed since that checkpoint was written.
        current = run.read_config() or model.config
        return as_tuned(replace(model, config=model.config.model_copy(update={"sampling": current.sampling})))
    if best:
        raise UserError(f"--best chooses among a run's checkpoints, and {source} is not a run folder")
    if (path / MANIFEST).exists():
        return as_tuned(from_checkpoint(Checkpoint.verified(path)))
    if (path / diffusers_format.INDEX).exists():
        return diffusers_format.read_pipeline(path, source)
    if (path / export.CONFIG).exists():
        return export.read_export(path, source)
    if (path / export.ONNX_ABOUT).exists():
        raise UserError(f"{source} is an ONNX export, which its own {export.ONNX_SCRIPT} runs; Imago needs the run")
    raise UserError(f"{source} is not a run, a checkpoint, an export or a diffusers pipeline")


def best_checkpoint(run: RunFolder) -> Checkpoint:
    checkpoints = published(run.checkpoints)
    if (step := best_step(run.metrics(), among=checkpoints)) is None:
        raise UserError(f"no checkpoint of {run.path} has a KID or a held-out error, so none is known to be best")
    return Checkpoint.verified(checkpoints[step])


def default_checkpoint(run: RunFolder, may_copy: bool) -> Checkpoint:
    """The newest that does not copy. If it may, or without --regularize, simply the newest."""
    if not (newest := newest_good(run.checkpoints)):
        raise UserError(f"{run.path} has no checkpoint yet")
    if may_copy or not newest.config.regularize:
        return newest
    history = CopyHistory.of(run, newest.config.sampling)
    paths = {step: path for step, path in published(run.checkpoints).items() if step <= newest.step}
    while (step := history.choice(paths)) and step != newest.step:
        try:
            return Checkpoint.verified(paths.pop(step))
        except DamagedError as error:
            logger.warning("Damaged checkpoint: %s. Skipped.", error)
    return newest


def from_checkpoint(checkpoint: Checkpoint) -> SavedModel:
    run = RunFolder(checkpoint.path.resolve().parent.parent)
    length = checkpoint.config.optimizer.ema_length
    assert length
    tracked = {each: checkpoint.tensors(prefix) for prefix, each in tracked_lengths(length).items()}
    return SavedModel(
        config=checkpoint.config,
        classes=tuple(checkpoint.manifest["classes"]),
        weights=tracked[length],
        step=checkpoint.step,
        origin=str(checkpoint.path),
        run=run if run.is_run() else None,
        pins=checkpoint.manifest.get("pins", {"data": {"sha256": checkpoint.manifest["data_fingerprint"]}}),
        scheduler=checkpoint.manifest.get("scheduler", {}),
        guide=checkpoint.tensors("snapshots.guide."),
        class_counts=checkpoint.manifest.get("class_counts", {}),
        tracked={each: state for each, state in tracked.items() if state},
    )


def as_tuned(model: SavedModel) -> SavedModel:
    """With the sampling options that its run chose for it, unless the run has been given others since."""
    asked, rows = model.config.sampling, model.run.metrics() if model.run else []
    row = next((row for row in rows if (row["step"], row.get("sampling")) == (model.step, sampling_name(asked))), {})
    current = (model.run and model.run.read_config()) or model.config
    chosen: Options = {name: value for name, value in tuned_options(row).items() if name in current.eval.tune}
    config = model.config.with_sampling(chosen)
    if (length := config.sampling.ema_length) is not None:
        model = replace(model, weights=synthesized(model.tracked, length, config.optimizer.decay))
    return replace(model, config=config, untuned=asked)


def copying_at(history: CopyHistory, step: int) -> str:
    if record := history.records.get(step):
        other = " They were drawn with other options." if record.sampling not in (None, history.sampling) else ""
        return f"At step {step}, {record}.{other}"
    return f"Copying was not measured at step {step}."


def announce(model: SavedModel) -> None:
    """Names the model. What the user might not expect is a warning, which a Python caller sees by default too."""
    if not (model.run and (history := history_of(model))):
        logger.info("Using %s", model.origin)
        return
    if model.config.condition.takes_image:
        logger.info("Using %s\nCopying is not measured for a model that is given an image.", model.origin)
        return
    evidence, steps = CopyEvidence.of(model), list(published(model.run.checkpoints))
    facts, surprises = [copying_at(history, model.step)], []
    if evidence.is_evaluated and not evidence.is_copying:
        facts = [f"At step {model.step}, `imago evaluate` found near-copies of a training image in {evidence.pooled}."]
    limit = f"under {COPY_LIMIT:.0%} copies" + (" in every class" if model.classes else "")
    record = history.records.get(model.step)
    if not (record and record.is_over_limit) and (found := copying_in_scores(model.run, model.step)):
        surprises.append(found)
    elif evidence.is_cleared:
        is_young = not evidence.is_proven and model.step < history.safe_steps
        reason = f", as it has made fewer than {SAFE_PASSES} passes over its images" if is_young else ""
        facts.append(f"It is cleared of copying{reason}.")
    if not evidence.is_cleared:
        if others := [step for step in steps if step != model.step and history.is_cleared(step)]:
            surprises.append(f"It is not known to have {limit}; step {max(others)} is.")
        else:
            surprises.append(f"No checkpoint of this run is known to have {limit}.")
    if (newest := max(steps, default=model.step)) != model.step and not history.is_acceptable(newest):
        surprises.append(f"The newest is not cleared of copying. {copying_at(history, newest)} --newest takes it.")
        surprises.append("`imago sample --newest --no-copies` draws from it and leaves the copies out.")
    logger.log(
        logging.WARNING if surprises else logging.INFO, "Using %s\n%s", model.origin, "\n".join(facts + surprises)
    )
