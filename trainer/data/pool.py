"""Decoding on all cores, in order, with a bounded amount in flight."""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import numpy as np

from trainer.data.entries import Decoded, Encoded, Prepared, Skipped, content_id
from trainer.data.framing import Framing
from trainer.data.image_set import PIXELS, RECORD, RECORDS
from trainer.data.patches import patch_name
from trainer.data.worker import Worker
from trainer.errors import UserError
from trainer.text import cause

Entry = Encoded | Prepared | Skipped
BATCH_ENTRIES = 128
BATCH_BYTES = 4_000_000


class Reusable:
    """Pixels that need no second decoding: those of a killed preparation, and of the set before its files changed."""

    def __init__(self, folders: Iterable[Path], framing: Framing) -> None:
        self.framing = framing
        self.indexes: list[tuple[Path, np.ndarray, np.ndarray, np.ndarray]] = []
        for folder in folders:
            with suppress(OSError):
                records = np.fromfile(folder / RECORDS, RECORD)
                rows = np.argsort(records["id"])
                self.indexes.append((folder / PIXELS, records, rows, records["id"][rows]))

    def find(self, image_id: int) -> Decoded | None:
        size, dtype, shape = self.framing.image_bytes, self.framing.dtype, self.framing.shape
        for file, records, rows, ids in self.indexes:
            place = ids.searchsorted(np.uint64(image_id))
            if place < len(ids) and ids[place] == image_id:
                row = int(rows[place])
                _, look, _, remarks = records[row].item()
                # A kill or a power cut can leave a record whose pixels never reached the disk, or only in part.
                with suppress(OSError, ValueError), file.open("rb", buffering=0) as stream:
                    stream.seek(row * size)
                    image = Decoded.of(np.frombuffer(stream.read(size), dtype).reshape(shape), remarks)
                    if image.look == look:
                        return image
        return None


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


def content_of(entry: Encoded) -> bytes | Skipped:
    try:
        return entry.read()
    except UserError:
        raise
    except Exception as error:  # each archive format has errors of its own
        return Skipped(entry.name, cause(error), "unreadable")


def decode_batch(batch: list[Entry], worker: Worker, earlier: Reusable) -> list[Prepared | Skipped]:
    done: dict[int, Prepared | Skipped] = {}
    waiting: list[tuple[int, Encoded, int, bytes]] = []
    for place, entry in enumerate(batch):
        if not isinstance(entry, Encoded):
            done[place] = entry
            continue
        if isinstance(content := content_of(entry), Skipped):
            done[place] = content
        elif known := earlier.find(image_id := content_id(content)):
            done[place] = Prepared(entry.name, entry.label, image_id, known, entry.cells)
        else:
            waiting.append((place, entry, image_id, content))
    results = worker.decode([content for *_, content in waiting])
    for (place, entry, image_id, _), result in zip(waiting, results, strict=True):
        if isinstance(result, str):
            done[place] = Skipped(entry.name, result, "unreadable")
        else:
            done[place] = Prepared(entry.name, entry.label, image_id, result, entry.cells)
    return [done[place] for place in range(len(batch))]


def decode_all(
    entries: Iterable[Entry], framing: Framing, earlier: Reusable
) -> Generator[Prepared | Skipped, None, None]:
    """Threads read the files, which overlaps a network file system's delays, and each drives one worker."""
    cores = usable_cores()
    threads = ThreadPoolExecutor(cores)
    workers: dict[int, Worker] = defaultdict(lambda: Worker(framing))  # by thread
    pending: deque[Future[list[Prepared | Skipped]]] = deque()

    def run(batch: list[Entry]) -> list[Prepared | Skipped]:
        return decode_batch(batch, workers[threading.get_ident()], earlier)

    try:
        for batch in batched(entries, framing.image_bytes):
            pending.append(threads.submit(run, batch))
            if len(pending) > 2 * cores:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
        for worker in workers.values():
            worker.stop()


def patches_of(entry: Entry, worker: Worker) -> Iterable[Prepared | Skipped]:
    """The worker starts at once."""
    if not isinstance(entry, Encoded):
        return [entry]
    if isinstance(content := content_of(entry), Skipped):
        return [content]
    image_id, rows = content_id(content), worker.cut(content)

    def patches() -> Iterator[Prepared | Skipped]:
        for row in rows:
            if isinstance(row, str):
                yield Skipped(entry.name, row, "unreadable")
                continue
            for top, left, patch in row:
                patch_id = content_id(f"{image_id} {top} {left}".encode())
                yield Prepared(patch_name(entry.name, top, left), entry.label, patch_id, patch, entry.cells)

    return patches()


def cut_all(entries: Iterable[Entry], framing: Framing) -> Generator[Prepared | Skipped, None, None]:
    """Each worker has one image at a time, and hands it over a row of patches at a time."""
    workers = [Worker(framing) for _ in range(usable_cores())]
    pending: deque[Iterable[Prepared | Skipped]] = deque()
    try:
        for entry, worker in zip(entries, cycle(workers)):
            if len(pending) == len(workers):
                yield from pending.popleft()
            pending.append(patches_of(entry, worker))
        while pending:
            yield from pending.popleft()
    finally:
        for worker in workers:
            worker.stop()
