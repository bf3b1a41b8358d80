"""The samples' KID and recall against the training images, where the feature network is at hand."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from trainer.config.flags import Options
from trainer.data.batches import Examples
from trainer.data.classes import in_proportion
from trainer.errors import NonFiniteSamplesError, UserError
from trainer.evaluation.features import DINOV2, FeatureNetwork, dinov2
from trainer.evaluation.kid import Kid
from trainer.hardware import memory_advice
from trainer.planning.costs import check_sampling, reference_count
from trainer.planning.pacing import quality_plan, quality_steps
from trainer.planning.sizing import Workload
from trainer.storage.best import scored_rows
from trainer.storage.copy_history import sampling_name
from trainer.storage.run_folder import Row, RunFolder
from trainer.training.callback import Callback
from trainer.training.callbacks.timing import is_evaluated
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)
SCORING_SEED = 1  # no check for copies has it


@dataclass
class Scorer:
    """Draws samples to score, always from the same seeds. Only the main rank loads the network."""

    distinct: Examples
    workload: Workload
    device: torch.device
    precision: str
    interrupt: Callable[[], None]
    references: dict[int, Tensor] = field(default_factory=dict)
    failure: UserError | None = None

    def prepare(self, trainer: Trainer, count: int) -> None:
        """Raises if there is no feature network, before any sampling is wasted. It is sought once a launch."""
        if self.failure:
            raise self.failure
        try:
            trainer.ranks.from_main(lambda: len(self.reference(count)))
        except UserError as error:
            self.failure = error
            raise

    def labels(self, count: int) -> np.ndarray:
        """Classes are drawn as often as the real images have them."""
        return in_proportion(self.real(count).labels, count)

    def draw(self, trainer: Trainer, count: int, sampling: Options) -> np.ndarray:
        model = replace(trainer.model, config=trainer.plan, label_cycle=self.labels(count).tolist())
        return np.stack(trainer.shared_pixels(range(count), SCORING_SEED, model, **sampling))

    def real(self, count: int) -> Examples:
        """The images that so many samples are scored against."""
        return self.distinct.spread(reference_count(self.workload, count))

    @cached_property
    def network(self) -> FeatureNetwork:
        advice = f"For later runs without a network, `hf download {DINOV2}` keeps it at hand"
        return dinov2(None, self.distinct.array.shape[1:3], self.device, advice)

    def features(self, pixels: np.ndarray) -> Tensor:
        network = self.network
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16"):
            return network.features(pixels, self.interrupt)

    def reference(self, count: int) -> Tensor:
        if len(real := self.real(count)) not in self.references:
            self.references[len(real)] = self.features(real.gather().numpy())
        return self.references[len(real)]


@dataclass
class Quality(Callback):
    """It comes before the tuning, so that the last score compares with the earlier ones."""

    folder: RunFolder
    workload: Workload
    scorer: Scorer
    data_fingerprint: str

    def is_due(self, trainer: Trainer) -> bool:
        plan = trainer.plan
        if self.scorer.failure or plan.eval.quality == 0 or not is_evaluated(trainer, self.workload):
            return False
        if trainer.is_finished or plan.eval.quality:
            return True
        return trainer.step in quality_steps(plan, self.workload, plan.steps or 0)

    def run(self, trainer: Trainer) -> Row:
        plan = trainer.plan
        count, _ = quality_plan(plan, self.workload, plan.steps or trainer.step)
        # Scores compare best at one count, and once there is one, the last checkpoint needs its own for --best.
        earlier = trainer.ranks.from_main(lambda: [row["kid_samples"] for row in scored_rows(self.folder.metrics())])
        if earlier and count < 4 * earlier[-1] and not plan.eval.quality:
            count = earlier[-1]
        return self.measure(trainer, count) if count else {}

    def basis(self, trainer: Trainer) -> str:
        """Names how the samples were drawn, and what they were scored against."""
        return f"{sampling_name(trainer.plan.sampling)} {self.data_fingerprint[:12]}"

    def measure(self, trainer: Trainer, count: int) -> Row:
        is_first_try = not self.scorer.failure
        with memory_advice("scoring samples. Lower --eval.quality."):
            try:
                self.scorer.prepare(trainer, count)
                samples = self.scorer.draw(trainer, count, check_sampling(trainer.plan))
            except NonFiniteSamplesError:
                return {}
            except UserError as error:
                if is_first_try:
                    logger.warning("The samples get no KID: %s.", error)
                return {}
            return trainer.ranks.from_main(partial(self.figures, samples)) | {"kid_basis": self.basis(trainer)}

    def figures(self, samples: np.ndarray) -> Row:
        from trainer.evaluation.scoring import overlap  # its library takes a second to import

        features, reference = self.scorer.features(samples), self.scorer.reference(len(samples))
        kid, recall = Kid.of(features, reference), overlap(features, reference)["recall"]
        return {"kid": kid.value, "kid_error": kid.sampling_error, "kid_samples": len(samples), "recall": recall}
