"""Measures copying, and answers it: with more regularisation, and at last with an early end."""

import logging
import math
from dataclasses import asdict, dataclass
from functools import cached_property, partial

import numpy as np
import torch

from trainer.data.batches import Examples
from trainer.data.pictures import save_picture
from trainer.errors import NonFiniteSamplesError
from trainer.evaluation.copies import MOST_IMAGES_IN_MEMORY, Copies, CopySearch
from trainer.hardware import memory_advice
from trainer.planning.pacing import CHECK_SAMPLES, check_sampling, most_check_samples, safe_steps
from trainer.planning.sizing import Workload
from trainer.storage.copy_history import COPY_LIMIT, CopyRecord, sampling_name
from trainer.storage.run_folder import Row, RunFolder
from trainer.training.callback import Callback
from trainer.training.callbacks.pace import end_at
from trainer.training.callbacks.timing import is_checked, is_evaluated
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)
# Each rise sets the samples back for a while, so the first is small, and all wait until copies are near.
FIRST_STRENGTH, LEAST_NOVELTY = 1 / 16, 0.92
PROVABLE_RATE = 0.0125  # a higher one takes more samples to tell from the limit than are ever drawn
WIND_DOWN_SHARE = 0.1


@dataclass
class CopyCheck(Callback):
    folder: RunFolder
    distinct: Examples
    held_out: Examples
    """Both as pixels, even for a model of latents."""
    workload: Workload
    device: torch.device
    has_state = True  # the regularisation that it sets, which a checkpoint has from before the check

    def is_decisive(self, trainer: Trainer) -> bool:
        """Whether this step's checkpoint needs a check to be cleared."""
        is_last = trainer.is_finished and trainer.step >= safe_steps(trainer.plan, self.workload)
        return is_checked(trainer, self.workload) or (is_last and trainer.plan.regularize)

    def is_due(self, trainer: Trainer) -> bool:
        # A search of a larger set costs many steps, and it is not copied in a few passes.
        is_cheap = self.workload.distinct_images <= MOST_IMAGES_IN_MEMORY
        return self.is_decisive(trainer) or (is_cheap and is_evaluated(trainer, self.workload))

    def run(self, trainer: Trainer) -> Row:
        count = CHECK_SAMPLES if self.is_decisive(trainer) else trainer.plan.eval.count or 0
        with memory_advice("looking for copies. Lower --eval.count."):
            records = self.measure(trainer, trainer.step, count)
        if not records:
            return {}
        if is_checked(trainer, self.workload) and not trainer.is_finished:
            # By the first samples alone, since the time that is left sets how many more there are.
            return asdict(records[-1]) | self.steer(trainer, records[0])
        return asdict(records[-1])

    def measure(self, trainer: Trainer, step: int, count: int) -> list[CopyRecord]:
        """Of `count` samples, and then of more and more of them, for as long as that may yet clear the checkpoint."""
        plan, ranks = trainer.plan, trainer.ranks
        if not ranks.from_main(lambda: self.search.can_judge):
            return []
        found: list[Copies] = []  # on the main rank, which alone searches

        def judge(samples: list[np.ndarray]) -> CopyRecord:
            found.append(self.search.find(np.stack(samples)))
            copies = sum(found[1:], found[0])
            save_picture(self.search.picture(copies), self.folder.picture("neighbours"))
            figures = copies.rate, len(copies.samples), self.search.allowance, copies.novelty
            return CopyRecord(step, *figures, sampling_name(plan.sampling))

        def record(start: int, stop: int) -> CopyRecord:
            # Other noise and other classes at each step, so that no check repeats an earlier one's luck.
            samples = trainer.shared_pixels(range(step + start, step + stop), step, **check_sampling(plan))
            return ranks.from_main(partial(judge, samples))

        try:
            records = [record(0, count)]
            while count < most_check_samples(plan, self.workload, step):
                if count >= CHECK_SAMPLES:
                    is_open = not records[-1].passes and records[-1].excess <= PROVABLE_RATE
                else:  # one chance copy among a few must not cost a run its last checkpoint
                    is_open = plan.regularize and step == plan.steps and records[-1].is_over_limit
                if not is_open:
                    break
                drawn, count = count, (count // CHECK_SAMPLES + 1) * CHECK_SAMPLES
                records.append(record(drawn, count))
        except NonFiniteSamplesError:
            return []
        return records

    @cached_property
    def search(self) -> CopySearch:
        return CopySearch(self.distinct, self.held_out, self.device)

    def steer(self, trainer: Trainer, record: CopyRecord) -> Row:
        plan = trainer.plan
        if trainer.regularization < 1 and plan.is_steered:
            if record.excess > COPY_LIMIT / 2 or record.novelty < LEAST_NOVELTY:
                doubled = max(FIRST_STRENGTH, 2 * trainer.regularization)
                trainer.regularize(min(1.0, 2 * doubled if record.is_over_limit else doubled))
                message = "Step %d: the model is beginning to memorise, so regularisation rises to %.0f%%."
                logger.info(message, trainer.step, 100 * trainer.regularization)
            return {}
        end = trainer.step + math.ceil(WIND_DOWN_SHARE * trainer.step)
        if not (plan.minutes and record.is_over_limit and end < (plan.steps or math.inf)):
            return {}
        end_at(trainer, end, self.workload)
        trainer.schedule.is_winding_down = True
        return {"winds_down_to": end}
