"""Measures copying, and answers it: with more regularisation, and at last with an early end."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch

from trainer.data.batches import Examples
from trainer.data.pictures import save_picture
from trainer.errors import NonFiniteSamplesError
from trainer.evaluation.class_risk import ClassRisk, Counts, first_round, in_turn, labels_of, next_round
from trainer.evaluation.copies import Copies, CopySearch
from trainer.hardware import memory_advice
from trainer.planning.costs import check_sampling, is_searched_quickly
from trainer.planning.pacing import (
    CHECK_SAMPLES,
    ends_with_check,
    further_check_samples,
    safe_steps,
)
from trainer.planning.sizing import Workload
from trainer.storage.copy_history import COPY_LIMIT, CopyRecord, sampling_name
from trainer.storage.copy_tally import Tally
from trainer.storage.run_folder import Row, RunFolder
from trainer.text import listed
from trainer.training.callback import Callback
from trainer.training.callbacks.pace import end_at
from trainer.training.callbacks.timing import is_checked, is_evaluated
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)
# Each rise sets the samples back for a while, so the first is small, and all wait until copies are near.
FIRST_STRENGTH, LEAST_NOVELTY = 1 / 16, 0.92
WIND_DOWN_SHARE = 0.1
SAMPLES_AT_ONCE = 2048


@dataclass
class CopyCheck(Callback):
    folder: RunFolder
    distinct: Examples
    held_out: Examples
    """Both as pixels, even for a model of latents."""
    risk: ClassRisk
    workload: Workload
    device: torch.device
    interrupt: Callable[[], None]
    has_state = True  # the regularisation that it sets, which a checkpoint has from before the check

    def is_decisive(self, trainer: Trainer) -> bool:
        """Whether this step's checkpoint needs a check to be cleared."""
        is_last = trainer.is_finished and ends_with_check(trainer.plan, self.workload, trainer.step)
        return is_checked(trainer, self.workload) or is_last

    def is_due(self, trainer: Trainer) -> bool:
        is_quick = is_searched_quickly(self.workload)
        return self.is_decisive(trainer) or (is_quick and is_evaluated(trainer, self.workload))

    def run(self, trainer: Trainer) -> Row:
        with memory_advice("looking for copies. Lower --eval.count."):
            records = self.measure(trainer, trainer.step, self.is_decisive(trainer))
        if not records:
            return {}
        if is_checked(trainer, self.workload) and not trainer.is_finished:
            # By the first samples alone, since the time that is left sets how many more there are.
            return records[-1].as_row() | self.steer(trainer, records[0])
        return records[-1].as_row()

    def measure(self, trainer: Trainer, step: int, is_decisive: bool) -> list[CopyRecord]:
        """Of some samples, and then of more and more of them, for as long as that may yet clear the checkpoint."""
        plan = trainer.plan
        if not trainer.ranks.from_main(lambda: self.search.can_judge):
            return []
        at_risk = self.risk.at_risk(step, safe_steps(plan, self.workload))
        check = Check(self, trainer, step, self.risk.required(at_risk), is_decisive)
        try:
            if is_decisive:
                check.draw(first_round(check.required, step))
            others = [label for label in self.risk.sizes if not (is_decisive and label in check.required)]
            check.draw(in_turn(others, plan.eval.count or 0, step))
            # One chance copy among a few must not cost a run its last checkpoint.
            if check.records and check.records[-1].is_over_limit and check.drawn < CHECK_SAMPLES and step == plan.steps:
                check.draw(in_turn(others, CHECK_SAMPLES - check.drawn, step + check.drawn))
            first = check.drawn
            while is_decisive and check.records and not (record := check.records[-1]).copying_classes:
                is_routine = record.passes and step != plan.steps
                affordable = first + further_check_samples(plan, self.workload, step, is_routine) - check.drawn
                if not (counts := next_round(check.tallies, at_risk, min(affordable, SAMPLES_AT_ONCE))):
                    break
                check.draw(counts)
        except NonFiniteSamplesError:
            return []
        trainer.ranks.from_main(check.save_picture)
        return check.records

    @cached_property
    def search(self) -> CopySearch:
        return CopySearch(self.distinct, self.held_out, self.device, self.interrupt)

    def steer(self, trainer: Trainer, record: CopyRecord) -> Row:
        plan = trainer.plan
        if trainer.regularization < 1 and plan.is_steered:
            suspects = [f"'{name}'" for name, tally in record.copy_classes.items() if tally.is_suspect]
            if suspects or record.excess > COPY_LIMIT / 2 or record.novelty < LEAST_NOVELTY:
                doubled = max(FIRST_STRENGTH, 2 * trainer.regularization)
                trainer.regularize(min(1.0, 2 * doubled if record.is_over_limit else doubled))
                message = "Step %d: the model is beginning to memorise%s, so regularisation rises to %.0f%%."
                whom = f" {listed(suspects, 3)}" if suspects else ""
                logger.info(message, trainer.step, whom, 100 * trainer.regularization)
            return {}
        end = trainer.step + math.ceil(WIND_DOWN_SHARE * trainer.step)
        if not (plan.minutes and self.is_mostly_copied(trainer, record) and end < (plan.steps or math.inf)):
            return {}
        end_at(trainer, end, self.workload)
        trainer.schedule.is_winding_down = True
        return {"winds_down_to": end}

    def is_mostly_copied(self, trainer: Trainer, record: CopyRecord) -> bool:
        """A rare class that is copied is no reason to stop learning the common ones."""
        if not record.copy_classes:
            return record.is_over_limit
        sizes = {trainer.model.classes[label]: size for label, size in self.risk.sizes.items()}
        copied = sum(sizes[name] for name, tally in record.copy_classes.items() if tally.excess >= COPY_LIMIT)
        is_all_at_risk = record.copy_classes_at_risk == len(sizes)
        among = sum(sizes[name] for name in (record.copy_classes if is_all_at_risk else sizes))
        return record.is_over_limit and 2 * copied >= among


class Check:
    """The samples of one checkpoint, in rounds. All ranks draw them, and the main rank searches."""

    def __init__(self, owner: CopyCheck, trainer: Trainer, step: int, required: Counts, is_decisive: bool) -> None:
        self.owner, self.trainer, self.step = owner, trainer, step
        self.required, self.is_decisive = required, is_decisive
        self.drawn = 0
        self.records: list[CopyRecord] = []
        self.tallies: dict[int, Tally] = {}
        self.found: list[Copies] = []
        self.likeliest: list[Copies] = []

    def draw(self, counts: Counts) -> None:
        if not len(labels := labels_of(counts)):
            return
        # Other noise at each step, so that no check repeats an earlier one's luck.
        indices = range(start := self.step + self.drawn, start + len(labels))
        model = replace(self.trainer.model, label_cycle=np.roll(labels, start).tolist())
        samples = self.trainer.shared_pixels(indices, self.step, model, **check_sampling(self.trainer.plan))
        record, self.tallies = self.trainer.ranks.from_main(partial(self.judge, samples, labels))
        self.records.append(record)
        self.drawn += len(labels)

    def judge(self, samples: list[np.ndarray], labels: np.ndarray) -> tuple[CopyRecord, dict[int, Tally]]:
        search, classes = self.owner.search, self.trainer.model.classes
        new = search.find(np.stack(samples), labels)
        self.found.append(new.without_pixels())
        self.likeliest.append(new.likeliest())
        copies = Copies.joined(self.found)
        pooled, tallies = search.tallies(copies, with_real=self.is_decisive or copies.rate > 0)
        tallies = {label: replace(tally, required=self.required.get(label, 0)) for label, tally in tallies.items()}
        record = CopyRecord(
            self.step,
            pooled.rate,
            pooled.samples,
            pooled.allowance,
            copies.novelty,
            sampling_name(self.trainer.plan.sampling),
            copy_classes={classes[label]: tally for label, tally in tallies.items() if label >= 0},
            copy_classes_at_risk=len(self.required) if classes else 0,
            copy_false_alarms=pooled.false_alarms,
            copy_real_images=pooled.real_images,
        )
        return record, tallies

    def save_picture(self) -> None:
        if self.likeliest:
            picture = self.owner.search.picture(Copies.joined(self.likeliest), self.trainer.model.classes)
            save_picture(picture, self.owner.folder.picture("neighbours"), compress_level=1)  # training waits
