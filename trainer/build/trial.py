"""Real steps and saves of a run, in a folder that is thrown away: what --dry-run and --self-test are made of."""

import shutil
import signal
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainer.build.run import Run
from trainer.claim import Claim
from trainer.errors import UserError
from trainer.ranks import Ranks
from trainer.storage.checkpoint import Checkpoint, checkpoint_path
from trainer.storage.run_folder import RunFolder
from trainer.training.loop import UNTIMED_STEPS
from trainer.training.saving import Saver

MOST_TIMED_STEPS = 1000


@contextmanager
def scratch_folder(folder: RunFolder) -> Iterator[RunFolder]:
    """Inside the run's folder, so that it is on the storage that the run would use."""
    created = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
    scratch = folder.path / f".trial-{uuid.uuid4().hex[:8]}"
    # By default these would end the process with no clean-up.
    handlers = {number: signal.signal(number, lambda *_: sys.exit(1)) for number in (signal.SIGTERM, signal.SIGHUP)}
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


class Trial:
    def __init__(self, run: Run, ranks: Ranks, claim: Claim) -> None:
        self.run, self.state, self.ranks, self.config = run, run.state, ranks, run.state.config
        run.announce()
        self.state.config = self.config.updated({"steps": None})  # the trial may outlast the rate's schedule
        self.saver = Saver(run.folder, claim, ranks, run.provenance, step=0)
        self.batches = run.batches(first_step=0)
        ranks.from_main(run.folder.metrics_file.touch)
        self.seconds_per_step(UNTIMED_STEPS)

    def seconds_per_step(self, steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            self.state.advance(next(self.batches))
        seconds = time.perf_counter() - started
        self.check_divergence()
        return seconds / steps

    def check_divergence(self) -> None:
        if divergence := self.state.divergence(is_last=True):
            raise UserError(f"training diverged: {divergence}")

    def steps_in(self, seconds: float) -> int:
        """Never more than the run itself would take."""
        affordable = round(seconds / max(self.ranks.gathered(self.seconds_per_step(1))))
        return max(1, min(affordable, self.config.steps or affordable, MOST_TIMED_STEPS))

    def saved(self) -> Checkpoint:
        """Saves, and reads the result back on every rank."""
        self.state.read_losses(self.ranks)
        self.check_divergence()
        self.saver.save(self.state)
        self.saver.wait()
        path = checkpoint_path(self.run.folder.checkpoints, self.state.step)
        return self.ranks.each(lambda: Checkpoint.verified(path))[0]

    def speed(self, seconds_per_step: float) -> str:
        assert self.config.batch
        return f"{self.config.batch / seconds_per_step:,.1f} images a second, {seconds_per_step:.3g} s a step"
