"""Progress as a bar on a terminal, and as an occasional plain line in a log file."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TextIO, TypeVar

from tqdm import tqdm

logger = logging.getLogger(__name__)
T = TypeVar("T")
SECONDS_BETWEEN_LINES = 10


def console() -> TextIO:
    """stderr, unless a launcher has put a pipe between that and the terminal, as Accelerate does for one process."""
    is_piped = "ACCELERATE_MIXED_PRECISION" in os.environ and sys.stdout.isatty() and not sys.stderr.isatty()
    return sys.stdout if is_piped else sys.stderr


class Progress:
    def __init__(self, title: str, total: int | None, done: int = 0) -> None:
        self.title, self.total, self.done, self.first, self.note = title, total, done, done, ""
        self.started = self.last_line = time.monotonic()
        has_terminal = console().isatty() and logger.isEnabledFor(logging.INFO)
        self.bar = tqdm(
            file=console(),
            desc=title,
            total=total,
            initial=done,
            leave=False,
            dynamic_ncols=True,
            disable=not has_terminal,
        )

    def advance(self, count: int = 1) -> None:
        self.done += count
        self.bar.total = self.total
        self.bar.update(count)
        if time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES and self.done != self.total:
            self.print_line()

    def describe(self, note: str) -> None:
        is_first, self.note = not self.note, note
        self.bar.set_postfix_str(note, refresh=False)
        if is_first or self.done == self.total:
            self.print_line()

    def print_line(self) -> None:
        self.last_line = time.monotonic()
        if not self.bar.disable:
            return
        parts = [f"{self.title} {self.done}" + (f"/{self.total}" if self.total else ""), self.note]
        if self.total and self.done > self.first:
            left = (self.last_line - self.started) / (self.done - self.first) * max(0, self.total - self.done)
            parts.append(f"{tqdm.format_interval(left)} left")
        logger.info("%s", ", ".join(filter(None, parts)))

    def close(self) -> None:
        self.bar.close()


def tracked(items: Sequence[T], title: str) -> Iterator[T]:
    with closing(Progress(title, len(items))) as progress:
        for item in items:
            yield item
            progress.advance()
