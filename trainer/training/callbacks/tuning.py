"""At the end of a run that can afford it, finds the sampling options that suit the model."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from trainer.config.flags import Options, flag
from trainer.errors import UserError
from trainer.evaluation.tuning import Trial, tuned, vividness
from trainer.hardware import memory_advice
from trainer.planning.pacing import safe_steps, tuning_plan
from trainer.planning.sizing import Workload
from trainer.storage.copy_history import sampling_name
from trainer.storage.run_folder import TUNED, Row
from trainer.training.callback import Callback
from trainer.training.callbacks.copy_check import CopyCheck
from trainer.training.callbacks.quality import Scorer
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass
class Tune(Callback):
    """It comes before the last check for copies and the last preview, which draw with what it has chosen."""

    workload: Workload
    scorer: Scorer
    copy_check: CopyCheck

    def is_due(self, trainer: Trainer) -> bool:
        return trainer.is_finished and tuning_plan(trainer.plan, self.workload, trainer.step)[1] > 0

    def run(self, trainer: Trainer) -> Row:
        plan, (names, count) = trainer.plan, tuning_plan(trainer.plan, self.workload, trainer.step)
        start = plan.filled({"sampling.ema_length": plan.optimizer.ema_length}).sampling
        may_copy = trainer.step >= safe_steps(plan, self.workload) and not plan.condition.takes_image

        def trial_of(options: Options) -> Trial:
            samples = self.scorer.draw(trainer, count, options)
            return trainer.ranks.from_main(partial(self.measured, samples, may_copy))

        logger.info("Trying sampling options, on %d samples each.", count)
        with memory_advice("trying sampling options. Pass --eval.tune '' to go without."):
            try:
                self.scorer.prepare(trainer, count)
                chosen, first, best = tuned(start, names, trial_of)
            except UserError as error:
                logger.warning("The sampling options stay as they are: %s.", error)
                return {}
        trainer.model = replace(trainer.model, config=plan.with_sampling(chosen))
        values = " ".join(f"{flag(name)} {value:g}" for name, value in chosen.items())
        message = "This model will sample with %s. Its KID there is %.3g, from %.3g."
        logger.info(message, values, best.kid.value, first.kid.value)
        return {TUNED + name: value for name, value in chosen.items()} | {"sampling": sampling_name(plan.sampling)}

    def measured(self, pixels: np.ndarray, may_copy: bool) -> Trial:
        copy_rate, count = 0.0, len(pixels)
        if may_copy and (search := self.copy_check.search).can_judge:
            pooled, by_label = search.tallies(search.find(pixels, self.scorer.labels(count)), with_real=False)
            copy_rate = max([pooled.excess, *(tally.excess for tally in by_label.values() if tally.is_copying)])
        vivid = max(vividness(pixels, self.scorer.real(count).gather().numpy()))
        return Trial.of(self.scorer.features(pixels), self.scorer.reference(count), vivid, copy_rate)
