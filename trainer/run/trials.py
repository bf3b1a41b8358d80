"""Real steps and saves of a run, in a folder that is thrown away: what --dry-run and --self-test are made of."""

import shutil
import signal
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainer import hardware
from trainer.storage.checkpoint import Checkpoint, checkpoint_path
from trainer.storage.run_folder import RunFolder
from trainer.training.callbacks.checkpoints import Checkpoints
from trainer.training.clock import UNTIMED_STEPS
from trainer.training.trainer import Trainer

MOST_TIMED_STEPS = 1000


@contextmanager
def scratch_folder(folder: RunFolder) -> Iterator[RunFolder]:
    """Inside the run's folder, so that it is on the storage that the run would use."""
    created = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
    scratch = folder.path / f".trial-{uuid.uuid4().hex[:8]}"
    # By default these would end the process with no clean-up.
    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda *_: sys.exit(1)) for number in numbers}
    try:
        scratch.mkdir(parents=True)
        yield RunFolder(scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):
            for path in created:
                path.rmdir()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def seconds_per_step(trainer: Trainer, steps: int) -> float:
    batches, started = trainer.batches(), time.perf_counter()
    for _ in range(steps):
        trainer.advance(next(batches))
    hardware.wait_for(trainer.model.device)
    return (time.perf_counter() - started) / steps


def timed_steps(trainer: Trainer, seconds: float) -> tuple[int, float]:
    """Trains for about so long, but no longer than the run itself would. Gives the steps, and the seconds of one."""
    planned, trainer.plan = trainer.plan.steps, trainer.plan.updated({"steps": None})  # it may outlast the schedule
    seconds_per_step(trainer, UNTIMED_STEPS)
    affordable = round(seconds / max(trainer.ranks.gathered(seconds_per_step(trainer, 1))))
    steps = max(1, min(affordable, planned or affordable, MOST_TIMED_STEPS))
    step_seconds = max(trainer.ranks.gathered(seconds_per_step(trainer, steps)))
    trainer.read_losses(is_last=True)
    return steps, step_seconds


def saved(trainer: Trainer, checkpoints: Checkpoints) -> Checkpoint:
    """Saves, and reads the result back on every rank."""
    trainer.read_losses(is_last=True)
    trainer.ranks.from_main(checkpoints.folder.metrics_file.touch)
    checkpoints.save(trainer)
    checkpoints.wait()
    path = checkpoint_path(checkpoints.folder.checkpoints, trainer.step)
    return trainer.ranks.each(lambda: Checkpoint.verified(path))[0]


def speed(trainer: Trainer, step_seconds: float) -> str:
    return f"{trainer.plan.batch / step_seconds:,.1f} images a second, {step_seconds:.3g} s a step"
