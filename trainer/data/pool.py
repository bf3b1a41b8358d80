"""Decoding on all cores, in order, with a bounded amount in flight."""

import math
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue

from trainer.data.entries import Encoded, Prepared, Skipped, content_id
from trainer.data.framing import Framing
from trainer.data.reuse import Reusable
from trainer.data.worker import Worker
from trainer.text import cause

Entry = Encoded | Prepared | Skipped
BATCH_ENTRIES = 128
BATCH_BYTES = 4_000_000


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def batched(entries: Iterable[Entry], image_bytes: int) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    weight = 0
    for entry in entries:
        batch.append(entry)
        weight += image_bytes + (entry.size if isinstance(entry, Encoded) else 0)
        if len(batch) == BATCH_ENTRIES or weight >= BATCH_BYTES:
            yield batch
            batch, weight = [], 0
    yield batch


def decode_batch(batch: list[Entry], worker: Worker, earlier: Reusable) -> list[Prepared | Skipped]:
    done: dict[int, Prepared | Skipped] = {}
    waiting: list[tuple[int, Encoded, int, bytes]] = []
    for place, entry in enumerate(batch):
        if not isinstance(entry, Encoded):
            done[place] = entry
            continue
        try:
            content = entry.read()
        except Exception as error:  # each archive format has errors of its own
            done[place] = Skipped(entry.name, cause(error), "unreadable")
            continue
        if known := earlier.find(image_id := content_id(content)):
            done[place] = Prepared(entry.name, entry.label, image_id, *known)
        else:
            waiting.append((place, entry, image_id, content))
    results = worker.decode([content for *_, content in waiting])
    for (place, entry, image_id, _), result in zip(waiting, results, strict=True):
        if isinstance(result, str):
            done[place] = Skipped(entry.name, result, "unreadable")
        else:
            done[place] = Prepared(entry.name, entry.label, image_id, *result)
    return [done[place] for place in range(len(batch))]


def decode_all(
    entries: Iterable[Entry], framing: Framing, earlier: Reusable
) -> Generator[Prepared | Skipped, None, None]:
    """Threads read the files, which overlaps a network file system's delays, and each drives one worker."""
    workers = [Worker(framing) for _ in range(usable_cores())]
    idle: LifoQueue[Worker] = LifoQueue()
    for worker in workers:
        idle.put(worker)

    def run(batch: list[Entry]) -> list[Prepared | Skipped]:
        worker = idle.get()
        try:
            return decode_batch(batch, worker, earlier)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    pending: deque[Future[list[Prepared | Skipped]]] = deque()
    try:
        for batch in batched(entries, math.prod(framing.shape)):
            pending.append(threads.submit(run, batch))
            if len(pending) > 2 * len(workers):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.stop()
