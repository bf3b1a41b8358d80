"""The training loop."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from trainer.data.batches import Batch
from trainer.errors import StoppedError, UserError
from trainer.progress import Progress
from trainer.ranks import Ranks
from trainer.storage.run_folder import Row
from trainer.training.divergence import MOST_BAD_STEPS
from trainer.training.saving import Saver
from trainer.training.state import TrainState
from trainer.training.stopping import StopRequest

UNTIMED_STEPS = 2  # these compile, and fill caches


class Task(Protocol):
    """All ranks run every task that is due, and must agree on when it is."""

    def is_due(self, state: TrainState) -> bool: ...

    def run(self, state: TrainState) -> Row: ...


class Clock(Counter[str]):
    """Where the time has gone, in seconds."""

    last_lap = 0.0

    def lap(self) -> float:
        """The seconds since the last call, whatever they went on."""
        started, self.last_lap = self.last_lap, time.perf_counter()
        return self.last_lap - started

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self[activity] += time.perf_counter() - started  # type: ignore[assignment]


@dataclass
class Loop:
    state: TrainState
    tasks: Sequence[Task]
    commit: Callable[[Row], None]
    on_replanned: Callable[[], None]
    ranks: Ranks
    saver: Saver
    stop: StopRequest
    clock: Clock
    progress: Progress
    last_poll: Callable[[], list[bool]] | None = field(default=None, init=False)

    def train(self, batches: Iterator[Batch]) -> None:
        first_timed = self.state.step + UNTIMED_STEPS
        while not self.state.is_finished:
            with self.clock.timing("data"):
                batch = next(batches)
            with self.clock.timing("steps"):
                self.state.advance(batch)
            seconds = self.clock.lap()
            if self.state.step > first_timed and self.state.schedule.seconds is not None:
                self.state.schedule.seconds += seconds
            self.progress.advance()
            self.check_divergence()
            self.heed_ranks()
            self.run_tasks()

    def run_tasks(self) -> None:
        row: Row = {}
        planned = self.state.config
        for task in self.tasks:
            if task.is_due(self.state):
                with self.clock.timing(type(task).__name__.lower()):
                    row |= task.run(self.state)
        if self.state.config is not planned:
            self.progress.total = self.state.config.steps
            self.on_replanned()
        if row:
            with self.clock.timing("log"):
                self.commit({"step": self.state.step} | row)

    def heed_ranks(self) -> None:
        """Acts on what only some ranks have seen. Several ranks use the last step's poll, so that none waits for it."""
        minutes = self.state.config.checkpoint.minutes
        is_overdue = bool(minutes) and time.monotonic() - self.saver.saved_at > 60 * minutes
        was_saved = self.saver.step >= self.state.step - 1
        poll = self.ranks.poll([bool(self.stop.reason()), is_overdue, self.saver.has_failed()])
        answer, self.last_poll = (poll, None) if self.ranks.count == 1 else (self.last_poll, poll)
        must_stop, must_save, has_failed = answer() if answer else (False, False, False)
        if has_failed:
            self.saver.wait()
        if must_stop:
            raise StoppedError(self.stop.reason() or "another rank's request")
        if must_save and not self.state.skipped_in_a_row and (self.ranks.count == 1 or not was_saved):
            with self.clock.timing("save"):
                self.saver.save(self.state)

    def check_divergence(self) -> None:
        state = self.state
        if state.is_finished or state.step % MOST_BAD_STEPS == 0:
            state.read_losses(self.ranks)
        if divergence := state.divergence(state.is_finished):
            self.saver.wait()
            raise UserError(
                f"training diverged: {divergence}. {self.saver.last_good()} Start again with a lower --optimizer.lr; "
                "--init with a checkpoint and a new --out keeps what it had learned."
            )
