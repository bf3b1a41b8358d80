"""A bar on a terminal, and an occasional line in a log file."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from trainer.data.entries import Prepared, Skipped

logger = logging.getLogger(__name__)
SECONDS_BETWEEN_LINES = 15


def with_progress(entries: Iterable[Prepared | Skipped], total: int) -> Iterator[Prepared | Skipped]:
    has_bar = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
    started = last_line = time.monotonic()
    done = 0
    with tqdm(total=total, desc="Preparing", unit=" images", leave=False, disable=not has_bar) as bar:
        for entry in entries:
            yield entry
            if isinstance(entry, Prepared) or entry.kind == "unreadable":
                done += 1
                bar.update()
                if not has_bar and (now := time.monotonic()) - last_line > SECONDS_BETWEEN_LINES:
                    last_line, left = now, tqdm.format_interval((now - started) * max(0, total - done) / done)
                    logger.info(f"Prepared {done:,} of {total:,} images, {left} left")
