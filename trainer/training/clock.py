"""Where a launch's time goes."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

UNTIMED_STEPS = 2  # these compile, and fill caches


class Clock(Counter[str]):
    """Seconds by activity."""

    last_lap = 0.0

    @property
    def training(self) -> float:
        return self["steps"] + self["data"]

    def lap(self) -> float:
        """The seconds since the last call, whatever they went on."""
        started, self.last_lap = self.last_lap, time.perf_counter()
        return self.last_lap - started

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self[activity] += time.perf_counter() - started  # type: ignore[assignment]
