"""The denoising errors on training and held-out images. The main rank does the work."""

import logging
import math
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.func import functional_call

from trainer.data.batches import Examples
from trainer.evaluation.held_out import denoising_errors, overall
from trainer.hardware import memory_advice
from trainer.planning.sizing import Workload
from trainer.storage.run_folder import Row, RunFolder
from trainer.training.callback import Callback
from trainer.training.callbacks.timing import is_evaluated
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)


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
            return trainer.ranks.from_main(partial(self.measure, trainer))

    def basis(self, trainer: Trainer) -> str:
        """Names the images that the errors are measured on. Errors compare only on one basis."""
        count = min(trainer.plan.eval.count or 0, max(len(trainer.examples), len(self.held_out)))
        return f"{count}-{self.held_out_fingerprint[:12]}"

    def measure(self, trainer: Trainer) -> Row:
        count, pipeline = trainer.plan.eval.count or 0, trainer.model

        def errors(examples: Examples, weights: dict[str, Tensor]) -> dict[float, float]:
            # Through the average's modules, which leaves the compiled training model alone.
            denoiser = partial(functional_call, pipeline.denoiser, weights)
            return denoising_errors(pipeline, examples.spread(count), lambda *inputs: denoiser(inputs))

        by_set = {"train_error": errors(trainer.examples, {})}
        row: Row = {}
        if len(self.held_out):
            by_set["held_out_error"] = errors(self.held_out, {})
            row["held_out_error_raw"] = overall(errors(self.held_out, trainer.denoiser.state_dict()))
        for name, by_sigma in by_set.items():
            row |= {name: overall(by_sigma)} | {f"{name}_at_{sigma}": error for sigma, error in by_sigma.items()}
        if not all(map(math.isfinite, row.values())):
            logger.warning("No evaluation at step %d: the model's output is not finite.", trainer.step)
            return {}
        return row | {"basis": self.basis(trainer)}
