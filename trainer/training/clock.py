"""Where a launch's time goes."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

UNTIMED_STEPS = 2  # these compile, and fill caches


class Clock(Counter[str]):
    """Seconds by activity."""

    last_lap = 0.0
    activity: str | None = None

    @property
    def training(self) -> float:
        return self["steps"] + self["data"]

    def lap(self) -> float:
        """The seconds since the last call, whatever they went on."""
        started, self.last_lap = self.last_lap, time.perf_counter()
        return self.last_lap - started

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Within another activity, it takes its time away from that one."""
        outer, self.activity, started = self.activity, activity, time.perf_counter()
        try:
            yield
        finally:
            self.activity, seconds = outer, time.perf_counter() - started
            self[activity] += seconds  # type: ignore[assignment]
            if outer:
                self[outer] -= seconds  # type: ignore[assignment]
