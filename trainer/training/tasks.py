"""The periodic tasks that all ranks take part in: saving and logging."""

import statistics
from dataclasses import dataclass

from trainer.config.pacing import check_steps
from trainer.config.sizing import Facts
from trainer.progress import Progress
from trainer.ranks import Ranks
from trainer.storage.run_folder import Row
from trainer.training.loop import Clock
from trainer.training.saving import Saver
from trainer.training.state import TrainState


def is_multiple(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)


def is_checked(state: TrainState, facts: Facts) -> bool:
    """Whether this is one of the steps at which copying steers the run."""
    return not state.skipped_in_a_row and state.step in check_steps(state.config, facts, state.step)


def is_evaluated(state: TrainState, facts: Facts) -> bool:
    options = state.config.eval
    is_periodic = is_multiple(state.step, options.every) and not state.skipped_in_a_row
    return bool(options.count) and (state.is_finished or is_periodic or is_checked(state, facts))


@dataclass
class Save:
    """Runs before the step's other tasks, so that it overlaps with them, and so that they cannot lose it."""

    saver: Saver
    facts: Facts

    def is_due(self, state: TrainState) -> bool:
        config, step = state.config, state.step
        assert config.batch
        period = config.checkpoint.epochs * len(state.examples)
        ends_epoch = bool(period) and step * config.batch // period > (step - 1) * config.batch // period
        intervals = config.checkpoint.every, config.checkpoint.milestones
        is_periodic = ends_epoch or any(is_multiple(step, every) for every in intervals)
        # Any measured step may turn out to be the best, or the last that does not copy.
        is_measured = is_checked(state, self.facts) or is_evaluated(state, self.facts)
        # Weights that give no finite gradient must not push the good checkpoints out.
        return state.is_finished or is_measured or (is_periodic and not state.skipped_in_a_row)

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
        state.read_losses(self.ranks)
        row: Row = {
            "learning_rate": state.learning_rate(state.step - 1),
            "epoch": state.step * state.config.batch / len(state.examples),
            "skipped_steps": state.skipped,
            "regularization": state.regularization,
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
