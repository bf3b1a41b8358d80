"""Keeping a budget in minutes, by turning it into steps and correcting them when the speed changes."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field

from trainer.planning.pacing import steps_in_time, with_intervals
from trainer.planning.sizing import Workload, steps_of_epochs
from trainer.storage.run_folder import Row
from trainer.training.callback import Callback
from trainer.training.clock import UNTIMED_STEPS
from trainer.training.trainer import Trainer

# Shares of the budget.
TIMED_SHARE, LOOK_SHARE, TOLERATED_SHARE = 0.05, 0.005, 0.015
MOST_TIMED_SECONDS, MOST_SECONDS_BETWEEN_LOOKS, TOLERATED_SECONDS = 20, 3, 1
TOLERATED_SHARE_OF_REST = 0.1  # an early plan need not be exact


def end_at(trainer: Trainer, steps: int, workload: Workload) -> None:
    """The first end that a run gets also settles how often it is previewed and evaluated."""
    trainer.end_at(steps)
    trainer.plan = with_intervals(trainer.plan, workload)


@dataclass
class Pace(Callback):
    """The ranks meet only now and then, at steps that the main rank names."""

    workload: Workload
    next_look: int = 0
    last_look: tuple[int, float] | None = None
    # The median of three ignores one stall, and follows a lasting change at the second look.
    step_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    timed_seconds: float = 0.0

    def is_due(self, trainer: Trainer) -> bool:
        is_timed = bool(trainer.plan.minutes) and not trainer.is_finished
        return is_timed and trainer.step >= max(self.next_look, trainer.first_step + UNTIMED_STEPS)

    def run(self, trainer: Trainer) -> Row:
        trainer.read_losses()  # until the device has caught up, the clock has only timed the queueing
        self.next_look, steps = trainer.ranks.from_main(lambda: self.look(trainer))
        if steps:
            end_at(trainer, steps, self.workload)
        return {}

    def look(self, trainer: Trainer) -> tuple[int, int | None]:
        """The step to look again at, and the new last step if it must move."""
        assert trainer.plan.minutes
        budget, now = 60 * trainer.plan.minutes, trainer.clock.training
        earlier, self.last_look = self.last_look, (trainer.step, now)
        if earlier is None:
            return trainer.step + 1, None
        self.timed_seconds += now - earlier[1]
        self.step_seconds.append((now - earlier[1]) / (trainer.step - earlier[0]))
        pause = min(LOOK_SHARE * budget, MOST_SECONDS_BETWEEN_LOOKS)
        steps, every = min(trainer.step, math.ceil(pause / self.step_seconds[-1])), trainer.plan.log.every
        # At a step that is logged, the device is waited for anyway.
        next_look = (trainer.step + steps) // every * every if steps >= every else trainer.step + steps
        return next_look, self.new_end(trainer, budget)

    def new_end(self, trainer: Trainer, budget: float) -> int | None:
        plan, schedule, typical = trainer.plan, trainer.schedule, statistics.median(self.step_seconds)
        is_timed = self.timed_seconds >= min(TIMED_SHARE * budget, MOST_TIMED_SECONDS)
        if schedule.seconds is None:
            if not is_timed:
                return None
            schedule.seconds = trainer.step * typical
        steps = steps_in_time(plan, self.workload, typical, trainer.step, schedule.seconds)
        if plan.steps is None:
            is_short = 4 * trainer.step >= (steps_of_epochs(plan, self.workload) or math.inf)
            # The timed steps took the full rate, so the fall must begin after them for config.yaml to repeat the run.
            fewest = (trainer.step - trainer.first_step) / (1 - plan.optimizer.decay or 1)
            return max(steps, math.ceil(fewest)) if is_timed or is_short else None
        rest = budget - schedule.seconds
        tolerated = max(TOLERATED_SHARE * budget, TOLERATED_SHARE_OF_REST * rest, TOLERATED_SECONDS)
        is_off = abs(steps - plan.steps) * typical > tolerated
        return steps if is_off and not (schedule.is_winding_down and steps > plan.steps) else None
