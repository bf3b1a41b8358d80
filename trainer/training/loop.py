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
from trainer.training.saving import Saver
from trainer.training.state import TrainState
from trainer.training.stopping import StopRequest

# fp16 skips some steps by design, while its loss scale settles; this is well beyond those.
MOST_SKIPPED_IN_A_ROW = 25


class Task(Protocol):
    """All ranks run every task that is due, and must agree on when it is."""

    def is_due(self, state: TrainState) -> bool: ...

    def run(self, state: TrainState) -> Row: ...


class Clock(Counter[str]):
    """Where the time has gone, in seconds."""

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
    ranks: Ranks
    saver: Saver
    stop: StopRequest
    clock: Clock
    progress: Progress
    last_poll: Callable[[], list[bool]] | None = field(default=None, init=False)

    def train(self, batches: Iterator[Batch]) -> None:
        while not self.state.is_finished:
            with self.clock.timing("data"):
                batch = next(batches)
            with self.clock.timing("steps"):
                self.state.advance(batch)
            self.progress.advance()
            self.check_divergence()
            self.heed_ranks()
            self.run_tasks()

    def run_tasks(self) -> None:
        row: Row = {}
        for task in self.tasks:
            if task.is_due(self.state):
                with self.clock.timing(type(task).__name__.lower()):
                    row |= task.run(self.state)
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
        is_hopeless = state.is_finished and state.skipped_in_a_row > 1 and not state.accelerator.scaler
        if state.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW or is_hopeless:
            self.saver.wait()
            raise UserError(
                f"training diverged: no gradient has been finite from step {state.step - state.skipped_in_a_row + 1} "
                f"to step {state.step}. {self.saver.last_good()} Start again with a lower --optimizer.lr; "
                "--init with a checkpoint and a new --out keeps what it had learned."
            )
