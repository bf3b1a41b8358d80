"""The denoising errors on training and held-out images. The ranks share the work."""

import logging
import math
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch

from trainer.data.batches import Examples
from trainer.data.order import evenly_spaced
from trainer.evaluation.held_out import NOISE_LEVELS, denoising_error, overall
from trainer.hardware import memory_advice
from trainer.planning.sizing import Workload
from trainer.storage.run_folder import Row, RunFolder
from trainer.training.callback import Callback
from trainer.training.callbacks.copy_check import FIRST_STRENGTH
from trainer.training.callbacks.timing import is_checked, is_evaluated
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)
RAW = "held_out_error_raw"  # of the weights that are not averaged
OVERFIT_GAP = 1.1


def as_unlabelled(train: Examples, held_out: Examples) -> Examples:
    """A class helps the model, so as large a share of the training images must go without one."""
    labelled, labels = np.flatnonzero(train.labels >= 0), train.labels.copy()
    surplus = len(labelled) - round(len(train) * np.mean(held_out.labels >= 0))
    labels[labelled[evenly_spaced(len(labelled), max(0, surplus))]] = -1
    return replace(train, labels=labels)


@dataclass
class Evaluate(Callback):
    folder: RunFolder
    workload: Workload
    train: Examples
    """Without the repeats that balance the classes, which the held-out images do not have either."""
    held_out: Examples
    """As the model diffuses them, which may be as latents."""
    held_out_fingerprint: str

    def is_due(self, trainer: Trainer) -> bool:
        return is_evaluated(trainer, self.workload)

    def run(self, trainer: Trainer) -> Row:
        with memory_advice("measuring the model. Lower --eval.count."):
            return self.measure(trainer)

    def basis(self, trainer: Trainer) -> str:
        """Names the images that the errors are measured on. Errors compare only on one basis."""
        count = min(trainer.plan.eval.count or 0, max(len(self.train), len(self.held_out)))
        return f"{count}-{self.held_out_fingerprint[:12]}"

    def measure(self, trainer: Trainer) -> Row:
        train, held_out = (each.spread(trainer.plan.eval.count or 0) for each in (self.train, self.held_out))
        sets = {"train_error": train}
        if len(held_out):
            sets = {"train_error": as_unlabelled(train, held_out), "held_out_error": held_out, RAW: held_out}

        def error(job: tuple[str, float]) -> float:
            name, sigma = job
            weights = trainer.denoiser.state_dict() if name == RAW else None
            return denoising_error(trainer.model, sets[name], sigma, weights)

        errors = iter(trainer.ranks.dealt(error, list(product(sets, NOISE_LEVELS))))
        row: Row = {}
        for name in sets:
            by_sigma = {sigma: next(errors) for sigma in NOISE_LEVELS}
            row[name] = overall(by_sigma)
            if name != RAW:
                row |= {f"{name}_at_{sigma}": error for sigma, error in by_sigma.items()}
        if not all(map(math.isfinite, row.values())):
            logger.warning("No evaluation at step %d: the model's output is not finite.", trainer.step)
            return {}
        return row | {"basis": self.basis(trainer)}


class Overfitting(Evaluate):
    """A model that is given an image is meant to come near a real one, so its errors steer it instead of its copies."""

    has_state = True  # the regularisation that it sets, which a checkpoint has from before
    untrained_gap: float | None = None

    def run(self, trainer: Trainer) -> Row:
        row = super().run(trainer)
        may_rise = trainer.plan.is_steered and trainer.regularization < 1 and not trainer.is_finished
        if may_rise and row and is_checked(trainer, self.workload) and self.overfits(trainer, row):
            trainer.regularize(min(1.0, max(FIRST_STRENGTH, 2 * trainer.regularization)))
            message = "Step %d: the model may be overfitting, so regularisation rises to %.0f%%."
            logger.info(message, trainer.step, 100 * trainer.regularization)
        return row

    def overfits(self, trainer: Trainer, row: Row) -> bool:
        """Some images are simply harder than others, which the errors without the network show."""
        if "held_out_error" not in row:
            return True  # nothing can be told, and so few images are soon memorised
        if self.untrained_gap is None:
            with trainer.model.denoiser.network.register_forward_hook(lambda *call: torch.zeros_like(call[-1])):
                self.untrained_gap = gap_in(untrained) if (untrained := self.measure(trainer)) else 1
        return gap_in(row) > OVERFIT_GAP * self.untrained_gap


def gap_in(row: Row) -> float:
    return row["held_out_error"] / row["train_error"]
