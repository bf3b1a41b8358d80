"""Keeps a second job out of a folder that is being written, with no `flock`, which Drive and some Lustre mounts lack.

Each job keeps a file of its own in the folder, and rewrites it every few seconds. A job on this machine is dead when
its process is; a job elsewhere is dead when its file stops changing. Clocks are never compared.
"""

import errno
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from trainer.errors import UserError
from trainer.files import read_json, write_json
from trainer.launcher import launcher

logger = logging.getLogger(__name__)
CLAIM_NAME = r"\.claim-\d+-[0-9a-f]{8}"
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 30.0


def identity(process: psutil.Process) -> list[float]:
    """Process ids are reused, so the start time goes with it: since boot, which no clock adjustment moves."""
    return [process.pid, process.create_time() - psutil.boot_time()]


def is_alive(recorded: list[float]) -> bool:
    try:
        process = psutil.Process(int(recorded[0]))
        return abs(identity(process)[1] - recorded[1]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def machine() -> str:
    """Containers can share a host name and still not see each other's processes."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.exists() else ''}"


class Claim:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file = folder / f".claim-{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        self.record: dict[str, Any] = {
            "machine": machine(),
            "folder": str(folder.resolve()),
            "process": identity(psutil.Process()),
            "launcher": identity(launcher() or psutil.Process()),
            "job": os.environ.get("SLURM_JOB_ID"),
            "restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0)),
            "holding": False,
            "beat": 0,
        }
        self.released = threading.Event()
        self.heart = threading.Thread(target=self.beat, daemon=True)

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.file, self.record)
        self.heart.start()
        try:
            self.outlast_others()
        except BaseException:
            self.__exit__()
            raise
        self.record["holding"] = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.released.set()
        self.heart.join()
        self.file.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()  # only if it is empty: a run that never began leaves nothing behind

    def beat(self) -> None:
        while not self.released.wait(HEARTBEAT_SECONDS):
            self.record["beat"] += 1
            with suppress(OSError):  # a full disk is reported by whoever needs the space
                if self.file.exists():  # a lost claim stays lost
                    write_json(self.file, self.record)

    def check(self) -> None:
        """Raises if this job was frozen for so long that another took the folder, or if the folder was moved."""
        if not self.file.exists():
            raise ClaimLostError(f"{self.folder} was moved, or taken over by another job, so this one writes no more")

    def outlast_others(self) -> None:
        for other in sorted(set(self.folder.glob(".claim-*")) - {self.file}):
            if re.fullmatch(CLAIM_NAME, other.name):
                self.outlast(other)

    def outlast(self, other: Path) -> None:
        """Returns once the job behind `other` is gone. Raises if it is at work."""
        first, deadline = read_json(other), time.monotonic() + SILENCE_SECONDS
        while first and (record := read_json(other)) and not self.is_known_dead(record):
            is_here = record["machine"] == self.record["machine"]
            is_overdue = time.monotonic() > deadline
            if is_here and not is_alive(record["launcher"]):
                is_working = is_overdue  # an orphan saves and leaves by itself
            elif not record["holding"] and other.name > self.file.name:
                is_working = False  # of two jobs that start together, the later gives way
            else:
                is_working = is_here or record["beat"] != first["beat"]
            if is_working:
                owner = f"process {record['process'][0]} on {record['machine'].split()[0]}"
                raise InUseError(f"{self.folder} is in use by {owner}; stop that job, or choose another --out")
            if is_overdue:
                break
            time.sleep(0.1)
        other.unlink(missing_ok=True)

    def is_known_dead(self, record: dict[str, Any]) -> bool:
        if record["machine"] == self.record["machine"]:
            # A claim in a copy of the folder belongs to the original.
            return not is_alive(record["process"]) or record["folder"] != self.record["folder"]
        is_same_job = record["job"] is not None and record["job"] == self.record["job"]
        return is_same_job and record["restarts"] < self.record["restarts"]


def is_in_use(folder: Path) -> bool:
    """Whether a live job has claimed the folder. It writes nothing, so it works on a full disk."""
    try:
        Claim(folder).outlast_others()
    except InUseError:
        return True
    return False


@contextmanager
def claim_when_free(folder: Path) -> Iterator[Claim]:
    """Claims the folder, waiting for as long as another job works in it."""
    has_waited = False
    with ExitStack() as stack:
        while True:
            try:
                claim = stack.enter_context(Claim(folder))
                break
            except InUseError:
                if not has_waited:
                    logger.info("Waiting for another job that is writing to %s", folder)
                has_waited = True
            except OSError as error:
                # A job that leaves removes the folder if it is empty, and on NFS a file replaced mid-read goes stale.
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
            time.sleep(HEARTBEAT_SECONDS / 2)
        yield claim


class InUseError(UserError):
    """A live job has claimed the folder."""


class ClaimLostError(UserError):
    """The folder is no longer this job's, so not even the failure may be recorded in it."""
