"""The task that measures copying, and answers it: with more regularisation, and at last with an early end."""

import logging
import math
from dataclasses import asdict, dataclass
from functools import cached_property, partial

import torch

from trainer.config.pacing import (
    FULL_SAMPLES,
    QUICK_SAMPLES,
    check_sampling,
    check_steps,
    most_check_samples,
    with_intervals,
)
from trainer.config.sizing import Facts
from trainer.data.pictures import save_picture
from trainer.errors import NonFiniteSamplesError
from trainer.evaluation.copies import MOST_IMAGES_IN_MEMORY, Copies, CopySearch
from trainer.hardware import memory_advice
from trainer.ranks import Ranks
from trainer.storage.copy_history import CopyHistory, CopyRecord
from trainer.storage.run_folder import Row, RunFolder
from trainer.training.data import RunData
from trainer.training.state import TrainState
from trainer.training.tasks import is_checked, is_evaluated

logger = logging.getLogger(__name__)
COPY_SEED = 1
# Each rise sets the samples back for a while, so the first is small, and all wait until copies are near.
FIRST_STRENGTH, STEERED_NOVELTY = 1 / 16, 0.92
PROVABLE_SHARE = 0.75  # of the limit; a higher rate would take more samples to tell from it than are ever drawn
WIND_DOWN_SHARE = 0.1


@dataclass
class CopyCheck:
    ranks: Ranks
    folder: RunFolder
    data: RunData
    facts: Facts
    device: torch.device

    def is_due(self, state: TrainState) -> bool:
        # A search of a larger set costs many steps, and it is not copied in a few passes.
        is_cheap = self.facts.distinct_images <= MOST_IMAGES_IN_MEMORY
        is_last = state.is_finished and self.has_begun(state)
        return is_last or is_checked(state, self.facts) or (is_cheap and is_evaluated(state, self.facts))

    def has_begun(self, state: TrainState) -> bool:
        return any(check_steps(state.config, self.facts, state.step))

    def run(self, state: TrainState) -> Row:
        with memory_advice("looking for copies. Lower --eval.count."):
            measured = self.ranks.from_main(partial(self.measure, state))
        if measured is None:
            return {}
        record, strength = measured
        if is_checked(state, self.facts) and not state.is_finished:
            return asdict(record) | self.steer(state, record, strength)
        return asdict(record)

    def measure(self, state: TrainState) -> tuple[CopyRecord, float] | None:
        """Also gives the strength of regularisation that the samples call for."""
        if not self.search.can_judge:
            return None
        try:
            copies = self.enough_copies(state)
        except NonFiniteSamplesError:
            return None
        save_picture(self.search.picture(copies), self.folder.picture("neighbours"))
        return self.record(state, copies), self.needed_strength(state, copies)

    def needed_strength(self, state: TrainState, copies: Copies) -> float:
        # Fixed counts, so that how closely a run is watched does not change it.
        quick, full = (self.record(state, copies.first(count)) for count in (QUICK_SAMPLES, FULL_SAMPLES))
        is_near = full.has_copies or full.novelty < STEERED_NOVELTY
        if not (is_near and (state.regularization or quick.shows_memorising)):
            return state.regularization
        doubled = max(FIRST_STRENGTH, 2 * state.regularization)
        return min(1.0, 2 * doubled if full.is_over_limit else doubled)

    def enough_copies(self, state: TrainState) -> Copies:
        """A few samples if nothing is amiss. Otherwise more, while the rate may yet be proven under the limit."""
        config = state.config
        is_decisive = is_checked(state, self.facts) or (state.is_finished and config.regularize)
        count = (config.eval.count or 0) if is_evaluated(state, self.facts) else 0
        if is_decisive and self.has_begun(state):
            count = QUICK_SAMPLES
        copies = self.drawn(state, 0, count)
        is_suspect = state.regularization > 0 or CopyHistory.of(self.folder.metrics()).suspect_from is not None
        if not is_decisive or not (is_suspect or self.record(state, copies).shows_memorising):
            return copies
        while (count := len(copies.samples)) < most_check_samples(config, self.facts, state.step):
            record = self.record(state, copies)
            if count >= FULL_SAMPLES and (record.is_proven or record.copy_rate > PROVABLE_SHARE * record.limit):
                break
            copies += self.drawn(state, count, (count // FULL_SAMPLES + 1) * FULL_SAMPLES)
        return copies

    def drawn(self, state: TrainState, start: int, stop: int) -> Copies:
        pipeline = state.pipeline
        return self.search.find(pipeline.pixels(range(start, stop), COPY_SEED, **check_sampling(state.config)))

    def record(self, state: TrainState, copies: Copies) -> CopyRecord:
        return CopyRecord(state.step, copies.rate, len(copies.samples), self.search.false_alarm_rate, copies.novelty)

    @cached_property
    def search(self) -> CopySearch:
        return CopySearch(self.data.distinct_train, self.data.held_out, self.device)

    def steer(self, state: TrainState, record: CopyRecord, strength: float) -> Row:
        config = state.config
        if state.regularization < 1 and config.is_steered:
            if strength > state.regularization:
                state.regularize(strength)
                message = "Step %d: the model is beginning to memorise, so regularisation rises to %.0f%%."
                logger.info(message, state.step, 100 * state.regularization)
            return {}
        end = state.step + math.ceil(WIND_DOWN_SHARE * state.step)
        if not (config.minutes and record.is_over_limit and end < (config.steps or math.inf)):
            return {}
        state.end_at(end)
        state.config = with_intervals(state.config, self.facts)  # if the budget was still being timed
        state.schedule.is_winding_down = True
        return {"winds_down_to": end}
