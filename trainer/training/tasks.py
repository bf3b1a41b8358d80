"""The periodic tasks that all ranks take part in: fixing the budget, saving and logging."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

from trainer.config.pacing import paced
from trainer.config.run import Config
from trainer.config.sizing import Facts
from trainer.progress import Progress
from trainer.ranks import Ranks
from trainer.storage.run_folder import Row
from trainer.training.loop import Clock
from trainer.training.saving import Saver
from trainer.training.state import TrainState

UNTIMED_STEPS = 2  # these compile, and fill caches
TIMED_SHARE, MOST_TIMED_SECONDS = 0.05, 20


def is_multiple(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)


@dataclass
class Pace:
    """Turns --minutes into a step count, once, by timing the first steps."""

    ranks: Ranks
    clock: Clock
    facts: Facts
    on_fixed: Callable[[Config], None]
    marks: list[float] = field(default_factory=list)

    def is_due(self, state: TrainState) -> bool:
        return state.config.steps is None

    def run(self, state: TrainState) -> Row:
        assert state.config.minutes
        self.marks.append(self.clock["steps"] + self.clock["data"])
        timed = self.marks[UNTIMED_STEPS - 1 :]
        durations = self.ranks.from_main(lambda: [later - earlier for earlier, later in pairwise(timed)])
        if sum(durations) >= min(TIMED_SHARE * 60 * state.config.minutes, MOST_TIMED_SECONDS):
            typical = statistics.fmean(durations[len(durations) // 2 :])  # the first share the machine with W&B's start
            state.config = paced(state.config, self.facts, typical, state.step, len(self.marks))
            self.on_fixed(state.config)
        return {}


@dataclass
class Save:
    """Runs before the step's other tasks, so that it overlaps with them, and so that they cannot lose it."""

    saver: Saver

    def is_due(self, state: TrainState) -> bool:
        config, step = state.config, state.step
        assert config.batch
        period = config.checkpoint.epochs * len(state.examples)
        ends_epoch = bool(period) and step * config.batch // period > (step - 1) * config.batch // period
        # Any evaluated step may turn out to be the best, so each is saved.
        intervals = (config.checkpoint.every, config.checkpoint.milestones, config.eval.count and config.eval.every)
        is_periodic = ends_epoch or any(is_multiple(step, every) for every in intervals)
        # Weights that give no finite gradient must not push the good checkpoints out.
        return state.is_finished or (is_periodic and not state.skipped_in_a_row)

    def run(self, state: TrainState) -> Row:
        self.saver.save(state)
        return {}


@dataclass
class Log:
    ranks: Ranks
    clock: Clock
    progress: Progress
    last_step: int
    last_seconds: float = 0.0

    def is_due(self, state: TrainState) -> bool:
        return state.is_finished or is_multiple(state.step, state.config.log.every)

    def run(self, state: TrainState) -> Row:
        assert state.config.batch
        state.window.collect(self.ranks)
        row: Row = {
            "learning_rate": state.learning_rate(state.step - 1),
            "epoch": state.step * state.config.batch / len(state.examples),
            "skipped_steps": state.skipped,
        }
        if state.window.losses:
            row = {
                "loss": statistics.fmean(state.window.losses),
                "grad_norm": statistics.fmean(state.window.norms),
            } | row
        seconds = self.clock["steps"] + self.clock["data"]
        if state.step > self.last_step:
            row["images_per_second"] = (
                (state.step - self.last_step) * state.config.batch / (seconds - self.last_seconds)
            )
        self.last_step, self.last_seconds = state.step, seconds
        loss = f"loss {row['loss']:.4f}" if "loss" in row else "no finite loss"
        self.progress.describe(loss + f", {state.skipped} steps skipped" * bool(state.skipped))
        return row
