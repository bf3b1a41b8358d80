"""The processes of a launch, and how they agree on things without touching the GPUs."""

import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer.errors import StoppedError, UserError, is_from_network
from trainer.meeting import gloo_group
from trainer.progress import tracked

T = TypeVar("T")
# Ranks wait here while one prepares data or draws a preview, however long that takes. A dead rank is still noticed at
# once, because its connection closes.
PATIENCE = timedelta(days=7)


class Ranks:
    """Each instance has a gloo group of its own, so each thread that communicates needs its own instance."""

    def __init__(self) -> None:
        self.count = dist.get_world_size() if dist.is_initialized() else 1
        self.index = dist.get_rank() if dist.is_initialized() else 0
        self.group: Any = gloo_group(PATIENCE) if self.count > 1 else None
        self.is_agreeing = False
        """Inside `each`, where a stop on this rank reaches the others."""
        if (launched := int(os.environ.get("WORLD_SIZE", 1))) != self.count:
            raise UserError(
                f"{launched} processes were launched but {self.count} joined; they would not train together"
            )

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def gathered(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.group:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If any rank meets a UserError or an OSError, or is stopped, all raise that."""
        outcome: Any
        was_agreeing, self.is_agreeing = self.is_agreeing, True
        try:
            outcome = work()
        except (UserError, StoppedError) as error:
            outcome = error
        except OSError as error:
            if is_from_network(error):
                raise
            outcome = UserError(str(error))
        finally:
            self.is_agreeing = was_agreeing
        outcomes = self.gathered(outcome)
        for outcome in outcomes:
            if isinstance(outcome, UserError | StoppedError):
                raise outcome
        return outcomes

    def from_main(self, work: Callable[[], T]) -> T:
        """Runs on the main rank while the others wait, and gives all of them its result."""
        return self.each(work if self.is_main else lambda: None)[0]  # type: ignore[return-value]

    def dealt(self, work: Callable[[Any], T], jobs: Sequence[Any]) -> list[T]:
        """Deals the jobs out to the ranks. Every rank gets every result, in order."""
        hands = self.each(lambda: [work(job) for job in jobs[self.index :: self.count]])
        return [hands[index % self.count][index // self.count] for index in range(len(jobs))]

    def mapped(self, work: Callable[[Sequence[int]], T], count: int, size: int, title: str) -> Iterator[T]:
        """The same for chunks of range(count), a round at a time, with a progress bar."""
        chunks = [range(start, min(start + size, count)) for start in range(0, count, size)]
        for first in tracked(range(0, len(chunks), self.count), title):
            yield from self.dealt(work, chunks[first : first + self.count])

    def poll(self, flags: Sequence[bool]) -> Callable[[], list[bool]]:
        """Starts asking whether any rank has each flag set. Call the result for the answer."""
        if not self.group:
            return lambda: list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        request = dist.all_reduce(votes, group=self.group, async_op=True)

        def answer() -> list[bool]:
            request.wait()
            return votes.bool().tolist()

        return answer


def disband(waits: bool = True) -> None:
    """Ends every group. A gloo thread that is still letting go of tensors when Python exits aborts the process."""
    if dist.is_initialized():
        if waits:
            Ranks().gathered(None)
        dist.destroy_process_group()
