"""The denoising errors on training and held-out images. The ranks share the work."""

import logging
import math
from dataclasses import dataclass
from itertools import product

from trainer.data.batches import Examples
from trainer.evaluation.held_out import NOISE_LEVELS, denoising_error, overall
from trainer.hardware import memory_advice
from trainer.planning.sizing import Workload
from trainer.storage.run_folder import Row, RunFolder
from trainer.training.callback import Callback
from trainer.training.callbacks.timing import is_evaluated
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)
RAW = "held_out_error_raw"  # of the weights that are not averaged


@dataclass
class Evaluate(Callback):
    folder: RunFolder
    workload: Workload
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
        count = min(trainer.plan.eval.count or 0, max(len(trainer.examples), len(self.held_out)))
        return f"{count}-{self.held_out_fingerprint[:12]}"

    def measure(self, trainer: Trainer) -> Row:
        sets = {"train_error": trainer.examples}
        if len(self.held_out):
            sets |= {"held_out_error": self.held_out, RAW: self.held_out}

        def error(job: tuple[str, float]) -> float:
            name, sigma = job
            weights = trainer.denoiser.state_dict() if name == RAW else None
            return denoising_error(trainer.model, sets[name].spread(trainer.plan.eval.count or 0), sigma, weights)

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
