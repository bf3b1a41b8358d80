"""Keeping a budget in minutes, by turning it into steps and correcting them when the speed changes."""

import math
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from trainer.config.budget import steps_of_epochs
from trainer.config.pacing import steps_in_time, with_intervals
from trainer.config.sizing import Facts
from trainer.ranks import Ranks
from trainer.storage.run_folder import Row
from trainer.training.loop import UNTIMED_STEPS, Clock
from trainer.training.state import TrainState

# Shares of the budget.
TIMED_SHARE, LOOK_SHARE, TOLERATED_SHARE = 0.05, 0.005, 0.015
MOST_TIMED_SECONDS, MOST_SECONDS_BETWEEN_LOOKS, TOLERATED_SECONDS = 20, 3, 1
TOLERATED_SHARE_OF_REST = 0.1  # an early plan need not be exact


@dataclass
class Pace:
    """The ranks meet only now and then, at steps that the main rank names."""

    ranks: Ranks
    clock: Clock
    facts: Facts
    is_suspect: Callable[[], bool]
    first_step: int
    next_look: int = 0
    last_look: tuple[int, float] | None = None
    # The median of three ignores one stall, and follows a lasting change at the second look.
    step_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    timed_seconds: float = 0.0

    def is_due(self, state: TrainState) -> bool:
        is_timed = bool(state.config.minutes) and not state.is_finished
        return is_timed and state.step >= max(self.next_look, self.first_step + UNTIMED_STEPS)

    def run(self, state: TrainState) -> Row:
        self.next_look, steps = self.ranks.from_main(lambda: self.look(state))
        if steps and state.config.steps is None:
            state.end_at(steps)
            state.config = with_intervals(state.config, self.facts)
        elif steps:
            state.end_at(steps)
        return {}

    def look(self, state: TrainState) -> tuple[int, int | None]:
        """The step to look again at, and the new last step if it must move."""
        assert state.config.minutes
        budget, now = 60 * state.config.minutes, self.clock["steps"] + self.clock["data"]
        earlier, self.last_look = self.last_look, (state.step, now)
        if earlier is None:
            return state.step + 1, None
        self.timed_seconds += now - earlier[1]
        self.step_seconds.append((now - earlier[1]) / (state.step - earlier[0]))
        pause = min(LOOK_SHARE * budget, MOST_SECONDS_BETWEEN_LOOKS)
        return state.step + min(state.step, math.ceil(pause / self.step_seconds[-1])), self.new_end(state, budget)

    def new_end(self, state: TrainState, budget: float) -> int | None:
        config, schedule, typical = state.config, state.schedule, statistics.median(self.step_seconds)
        is_timed = self.timed_seconds >= min(TIMED_SHARE * budget, MOST_TIMED_SECONDS)
        if schedule.seconds is None:
            if not is_timed:
                return None
            schedule.seconds = state.step * typical
        steps = steps_in_time(config, self.facts, typical, state.step, schedule.seconds, self.is_suspect())
        if config.steps is None:
            is_short = 4 * state.step >= (steps_of_epochs(config, self.facts) or math.inf)
            # The timed steps took the full rate, so the fall must begin after them for config.yaml to repeat the run.
            fewest = (state.step - self.first_step) / (1 - config.optimizer.decay or 1)
            return max(steps, math.ceil(fewest)) if is_timed or is_short else None
        rest = budget - schedule.seconds
        tolerated = max(TOLERATED_SHARE * budget, TOLERATED_SHARE_OF_REST * rest, TOLERATED_SECONDS)
        is_off = abs(steps - config.steps) * typical > tolerated
        return steps if is_off and not (schedule.is_winding_down and steps > config.steps) else None
