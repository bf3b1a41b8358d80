"""Measures a run's kept checkpoints again when the options have changed, so that they can still be chosen among."""

import logging
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial

from trainer.planning.pacing import quality_plan
from trainer.storage.checkpoint import Checkpoint, DamagedError, published
from trainer.storage.copy_history import sampling_name
from trainer.storage.copy_tally import PROVING_SAMPLES
from trainer.storage.run_folder import TUNED, Row, tuned_options
from trainer.training.callbacks.copy_check import CopyCheck
from trainer.training.callbacks.denoising_error import Evaluate
from trainer.training.callbacks.quality import Quality
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)


def remeasure(trainer: Trainer, evaluate: Evaluate, quality: Quality, copy_check: CopyCheck) -> None:
    folder, basis, sampling = evaluate.folder, evaluate.basis(trainer), sampling_name(trainer.plan.sampling)
    ranks, modules = trainer.ranks, trainer.learner.modules
    rows, paths = ranks.from_main(lambda: (folder.metrics(), published(folder.checkpoints)))
    asked = trainer.plan.eval.quality and quality_plan(trainer.plan, quality.workload, trainer.step)[0]
    for row in (row for row in rows if row["step"] in paths):
        has_old_errors = trainer.plan.eval.count and "train_error" in row and row.get("basis") != basis
        has_old_samples = "copy_samples" in row and row.get("sampling", sampling) != sampling
        has_old_score = trainer.plan.eval.quality != 0 and row.get("kid_basis") not in (None, quality.basis(trainer))
        lacks_score = bool(asked) and "train_error" in row and "kid" not in row and not quality.scorer.failure
        if not (has_old_errors or has_old_samples or has_old_score or lacks_score):
            continue
        logger.info("Measuring step %d again, with this launch's options and images.", row["step"])
        current = {prefix: deepcopy(module.state_dict()) for prefix, module in modules.items()}
        with suppress(DamagedError):
            checkpoint = ranks.from_main(partial(Checkpoint.verified, paths[row["step"]]))
            trainer.learner.load_modules(checkpoint)
            if has_old_errors:
                row |= evaluate.measure(trainer)
            if has_old_score or lacks_score:
                row |= quality.measure(trainer, asked or row["kid_samples"])
            if has_old_samples:
                measure_copying(trainer, copy_check, row)
            ranks.from_main(partial(folder.write_metrics, rows))
        for prefix, module in modules.items():
            module.load_state_dict(current[prefix])


def measure_copying(trainer: Trainer, copy_check: CopyCheck, row: Row) -> None:
    """The checkpoint keeps the options that were chosen for it, except those that the user has set since."""
    for name in tuned_options(row).keys() - trainer.plan.eval.tune:
        del row[TUNED + name]
    own = trainer.model
    trainer.model = replace(own, config=trainer.plan.with_sampling(tuned_options(row)))
    if records := copy_check.measure(trainer, row["step"], is_decisive=row["copy_samples"] >= PROVING_SAMPLES):
        row |= records[-1].as_row()
    trainer.model = own
