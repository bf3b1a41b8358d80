"""Finds the model in whatever the user points at: a run, a checkpoint, an export or a diffusers pipeline."""

from dataclasses import replace
from pathlib import Path

from trainer.errors import UserError
from trainer.storage import diffusers_format, export
from trainer.storage.checkpoint import MANIFEST, Checkpoint
from trainer.storage.choice import best_checkpoint, default_checkpoint, newest_checkpoint
from trainer.storage.hub_models import local_folder
from trainer.storage.run_folder import RunFolder
from trainer.storage.saved_model import SavedModel


def holds_images(path: Path) -> bool:
    """Whether it is there and holds no model."""
    markers = (MANIFEST, export.WEIGHTS, diffusers_format.INDEX)
    return path.exists() and not RunFolder(path).is_run() and not any((path / name).exists() for name in markers)


def open_model(source: str, best: bool = False, newest: bool = False) -> SavedModel:
    path = local_folder(source)
    run = RunFolder(path)
    if best and newest:
        raise UserError("give only one of --best and --newest")
    if run.is_run():
        return from_run(run, best, newest)
    if best:
        raise UserError(f"--best chooses among a run's checkpoints, and {source} is not a run folder")
    if (path / MANIFEST).exists():
        return from_checkpoint(Checkpoint.verified(path))
    if (path / diffusers_format.INDEX).exists():
        return diffusers_format.read_pipeline(path, source)
    if (path / export.CONFIG).exists():
        return export.read_export(path, source)
    raise UserError(f"{source} is not a run, a checkpoint, an export or a diffusers pipeline")


def from_run(run: RunFolder, best: bool, newest: bool) -> SavedModel:
    model = from_checkpoint(
        best_checkpoint(run) if best else newest_checkpoint(run) if newest else default_checkpoint(run)
    )
    # The sampling options may have been changed since that checkpoint was written.
    current = run.read_config() or model.config
    return replace(model, config=model.config.model_copy(update={"sampling": current.sampling}))


def from_checkpoint(checkpoint: Checkpoint) -> SavedModel:
    run = RunFolder(checkpoint.path.resolve().parent.parent)
    return SavedModel(
        config=checkpoint.config,
        classes=tuple(checkpoint.manifest["classes"]),
        weights=checkpoint.tensors("ema."),
        step=checkpoint.step,
        origin=str(checkpoint.path),
        run=run if run.is_run() else None,
        pins=checkpoint.manifest.get("pins", {"data": {"sha256": checkpoint.manifest["data_fingerprint"]}}),
        scheduler=checkpoint.manifest.get("scheduler", {}),
    )
