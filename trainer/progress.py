"""Messages and progress: a bar on a terminal or in a notebook, and an occasional plain line in a log file."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TextIO, TypeVar

from tqdm import tqdm

from trainer.text import printable

logger = logging.getLogger(__name__)
T = TypeVar("T")
SECONDS_BETWEEN_LINES = 10


def is_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def console() -> TextIO:
    """stderr, unless a launcher has put a pipe between that and the terminal, as Accelerate does for one process."""
    is_piped = "ACCELERATE_MIXED_PRECISION" in os.environ and sys.stdout.isatty() and not sys.stderr.isatty()
    return sys.stdout if is_piped or is_notebook() else sys.stderr


class AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed terminal must not stop a run from saving
            tqdm.write(as_text(record.getMessage()), file=console())


def as_text(message: str) -> str:
    """Messages quote users' file and class names, which must not steer the terminal."""
    return "\n".join(map(printable, message.split("\n")))


@contextmanager
def logging_to_console() -> Iterator[None]:
    """Shows the main rank's messages, and then leaves logging as it was. A level that the caller has set holds."""
    package = logging.getLogger("trainer")
    handlers, propagate, level = package.handlers, package.propagate, package.level
    package.handlers, package.propagate = handlers or [AboveTheBar()], False
    package.setLevel(level or (logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR))
    try:
        yield
    finally:
        package.handlers, package.propagate = handlers, propagate
        package.setLevel(level)


class Progress:
    def __init__(self, title: str, total: int | None, done: int = 0) -> None:
        self.title, self.total, self.done, self.first, self.note = title, total, done, done, ""
        self.started = self.last_line = time.monotonic()
        has_terminal = (console().isatty() or is_notebook()) and logger.isEnabledFor(logging.INFO)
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
