"""At the end of a run that can afford it, finds the sampling options that suit the model."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from trainer.config.flags import Options, flag
from trainer.data.batches import Examples
from trainer.data.order import Purpose, generator
from trainer.errors import UserError
from trainer.evaluation.features import DINOV2, FeatureNetwork, dinov2
from trainer.evaluation.tuning import Trial, tuned, vividness
from trainer.hardware import memory_advice
from trainer.planning.pacing import safe_steps, tunable, tuning_count
from trainer.planning.sizing import Workload
from trainer.storage.copy_history import sampling_name
from trainer.storage.run_folder import TUNED, Row
from trainer.training.callback import Callback
from trainer.training.callbacks.copy_check import CopyCheck
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)
TUNING_SEED, REFERENCE_IMAGES = 1, 1024  # no check for copies has that seed


@dataclass
class Tune(Callback):
    """It comes before the last check for copies and the last preview, which draw with what it has chosen."""

    workload: Workload
    copy_check: CopyCheck

    def is_due(self, trainer: Trainer) -> bool:
        return trainer.is_finished and tuning_count(trainer.plan, self.workload, trainer.step) > 0

    def run(self, trainer: Trainer) -> Row:
        plan, ranks = trainer.plan, trainer.ranks
        count = tuning_count(plan, self.workload, trainer.step)

        # Classes are drawn as often as the real images have them.
        labels = generator(0, Purpose.EVALUATION).permutation(self.real.labels).tolist()
        model = replace(trainer.model, label_cycle=labels)
        may_copy = trainer.step >= safe_steps(plan, self.workload)

        def trial_of(options: Options) -> Trial:
            samples = trainer.shared_pixels(range(count), TUNING_SEED, model, **options)
            return ranks.from_main(partial(self.measured, samples, may_copy))

        logger.info("Trying sampling options, on %d samples each.", count)
        with memory_advice("trying sampling options. Pass --eval.tune '' to go without."):
            try:
                ranks.from_main(lambda: len(self.reference))  # first, so that a failed download wastes no sampling
                chosen, first, best = tuned(plan.sampling, tunable(plan, self.workload), trial_of)
            except UserError as error:
                logger.warning("The sampling options stay as they are: %s.", error)
                return {}
        trainer.model = replace(trainer.model, config=plan.with_sampling(chosen))
        values = " ".join(f"{flag(name)} {value:g}" for name, value in chosen.items())
        logger.info("This model will sample with %s. Its KID there is %.3g, from %.3g.", values, best.kid, first.kid)
        return {TUNED + name: value for name, value in chosen.items()} | {"sampling": sampling_name(plan.sampling)}

    @cached_property
    def real(self) -> Examples:
        return self.copy_check.distinct.spread(REFERENCE_IMAGES)

    @cached_property
    def network(self) -> FeatureNetwork:
        advice = f"For later runs without a network, `hf download {DINOV2}` keeps it at hand"
        return dinov2(None, self.real.array.shape[1:3], self.copy_check.device, advice)

    @cached_property
    def reference(self) -> Tensor:
        return self.network.features(self.real.gather().numpy())

    def measured(self, samples: list[np.ndarray], may_copy: bool) -> Trial:
        pixels, copy_rate = np.stack(samples), 0.0
        if may_copy and (search := self.copy_check.search).can_judge:
            copy_rate = search.find(pixels).rate - search.allowance
        vivid = max(vividness(pixels, self.real.gather().numpy()))
        return Trial.of(self.network.features(pixels), self.reference, vivid, copy_rate)
