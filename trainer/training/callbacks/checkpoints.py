"""Writes checkpoints in the background: every rank its shard, then the main rank the manifest."""

import shutil
import time
import uuid
from collections import ChainMap
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from trainer.claim import Claim
from trainer.config.run import Plan
from trainer.errors import DivergedError, StoppedError, UserError
from trainer.files import flush
from trainer.planning.sizing import Workload
from trainer.ranks import Ranks
from trainer.storage import checkpoint
from trainer.storage.best import best_step
from trainer.storage.copy_history import CopyHistory
from trainer.storage.run_folder import RunFolder
from trainer.training.callback import Callback, is_multiple
from trainer.training.callbacks.timing import is_checked, is_evaluated, is_learning
from trainer.training.stopping import StopRequest
from trainer.training.trainer import Trainer

SECONDS_TO_FINISH_AFTER_FAILURE, SECONDS_BETWEEN_POLLS = 120, 0.05


def share_of(tensors: dict[str, Tensor], rank: int, ranks: int) -> dict[str, Tensor]:
    """Ranks hold the same state, so each tensor goes to whichever has least to write so far."""
    loads, share = [0] * ranks, {}
    for name in sorted(tensors, key=lambda name: (-tensors[name].nbytes, name)):
        owner = loads.index(min(loads))
        loads[owner] += tensors[name].nbytes
        if owner == rank:
            share[name] = tensors[name]
    return share


class Checkpoints(Callback):
    """Saves by the step, by the clock, and on a stop. It comes before the slow callbacks, so that it overlaps them."""

    def __init__(
        self,
        folder: RunFolder,
        claim: Claim,
        stop: StopRequest,
        ranks: Ranks,
        workload: Workload,
        provenance: dict[str, Any],
    ) -> None:
        """`provenance` is what every manifest says besides the training state."""
        self.folder, self.claim, self.stop, self.workload, self.provenance = folder, claim, stop, workload, provenance
        self.background_ranks = Ranks()
        self.attempt = ranks.from_main(lambda: uuid.uuid4().hex[:8])
        self.milestones = ranks.from_main(lambda: checkpoint.milestones(folder.checkpoints))
        self.writing: Future[None] | None = None
        self.last_poll: Callable[[], list[bool]] | None = None
        self.step = self.published_step = 0
        self.is_running = False
        self.polled_step, self.polled_at, self.steps_per_poll = 0, 0.0, 1

    def interrupt(self) -> None:
        """For slow work on one rank, inside `Ranks.each`, to call now and then: a stop abandons that work."""
        if self.is_running and (reason := self.stop.reason()):
            raise StoppedError(reason)

    @contextmanager
    def running(self, trainer: Trainer) -> Iterator[None]:
        self.step = self.published_step = trainer.step
        self.saved_at, self.is_running = time.monotonic(), True
        trainer.stop_reason = next(filter(None, trainer.ranks.gathered(self.stop.reason())), None)
        try:
            with self.stop.interrupting(trainer):
                yield
            if trainer.stop_reason:
                self.save(trainer)
        except DivergedError as error:
            self.wait()
            raise UserError(
                f"{error}. {self.last_good()} Start again with a lower --optimizer.lr; "
                "--init with a checkpoint and a new --out keeps what it had learned."
            ) from None
        except Exception:
            # A callback's bug leaves the weights sound. Several ranks could not agree on saving them.
            with suppress(Exception):
                if trainer.ranks.count == 1 and not trainer.is_stepping and is_learning(trainer):
                    self.save(trainer)
            if self.writing:  # whatever else has gone wrong, a checkpoint that is on its way is worth having
                wait([self.writing], timeout=SECONDS_TO_FINISH_AFTER_FAILURE)
            raise
        self.wait()

    def is_due(self, trainer: Trainer) -> bool:
        plan, step, options = trainer.plan, trainer.step, trainer.plan.checkpoint
        period = options.epochs * len(trainer.examples)
        ends_epoch = bool(period) and step * plan.batch // period > (step - 1) * plan.batch // period
        is_periodic = ends_epoch or is_multiple(step, options.every) or is_multiple(step, options.milestones)
        is_asked = self.poll(trainer) or is_periodic
        is_measured = is_checked(trainer, self.workload) or is_evaluated(trainer, self.workload)
        # Weights that give no finite gradient must not push the good checkpoints out.
        return trainer.is_finished or is_measured or (is_asked and is_learning(trainer))

    def poll(self, trainer: Trainer) -> bool:
        """Acts on what only some ranks have seen, and says whether the clock asks for a save.

        Several ranks use the poll before, so that none waits. A poll can outlast a GPU's step, so quick ones share it.
        """
        is_alone, now = trainer.ranks.count == 1, time.monotonic()
        if not is_alone and trainer.step < self.polled_step + self.steps_per_poll:
            return False
        minutes = trainer.plan.checkpoint.minutes
        is_overdue = bool(minutes) and now - self.saved_at > 60 * minutes
        has_failed = self.writing is not None and self.writing.done() and self.writing.exception() is not None
        is_slow = now - self.polled_at > SECONDS_BETWEEN_POLLS
        poll = trainer.ranks.poll([bool(self.stop.reason()), is_overdue, has_failed, is_slow])
        answer, self.last_poll = (poll, None) if is_alone else (self.last_poll, poll)
        must_stop, must_save, has_failed, is_slow = answer() if answer else (False, False, False, True)
        is_current = is_alone or self.step < self.polled_step
        self.steps_per_poll = max(1, self.steps_per_poll - 1) if is_slow else min(10, self.steps_per_poll + 1)
        self.polled_step, self.polled_at = trainer.step, now
        if has_failed:
            self.wait()
        if must_stop:
            raise StoppedError(self.stop.reason() or "another rank's request")
        return must_save and is_current

    def run(self, trainer: Trainer) -> None:
        self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        """Training waits only for the copy to host memory. All ranks must call it."""
        if trainer.step == self.step:
            return
        self.wait()
        self.buffers = trainer.learner.buffer_names()
        if trainer.read_losses().is_exploding:  # such weights must not push the good checkpoints out
            return
        share = share_of(trainer.learner.tensors(), trainer.ranks.index, trainer.ranks.count)
        snapshot = {name: tensor.to("cpu", copy=True) for name, tensor in share.items()}
        manifest = {"step": trainer.step, "config": trainer.plan.as_file(), "counters": trainer.counters()}
        # The thread ends with the save: while it lives, its OpenMP team slows a CPU's steps by a quarter.
        thread = ThreadPoolExecutor(1)
        self.writing = thread.submit(self.write, snapshot, manifest | self.provenance, trainer.plan)
        thread.shutdown(wait=False)
        self.step, self.saved_at = trainer.step, time.monotonic()

    def wait(self) -> None:
        if self.writing:
            self.writing.result()

    def last_good(self) -> str:
        path = checkpoint.checkpoint_path(self.folder.checkpoints, self.published_step)
        return f"The last good checkpoint is {path}." if self.published_step else "There is no checkpoint yet."

    def write(self, snapshot: dict[str, Tensor], manifest: dict[str, Any], plan: Plan) -> None:
        ranks, step = self.background_ranks, manifest["step"]
        staging = checkpoint.staging_path(self.folder.checkpoints, step, self.attempt)

        def write_shard() -> dict[str, str]:
            # A buffer may be a mask of infinities.
            if any(
                each.isnan().any() if name in self.buffers else not each.isfinite().all()
                for name, each in snapshot.items()
            ):
                raise UserError(f"training diverged: the weights at step {step} are not finite. {self.last_good()}")
            with self.explaining_failure(staging):
                return checkpoint.write_shard(staging, ranks.index, ranks.count, snapshot)

        def publish(shards: list[dict[str, str]]) -> None:
            self.claim.check()
            with self.explaining_failure(staging):
                flush(self.folder.metrics_file)  # a resume trusts every row before its checkpoint
                checkpoint.publish(staging, manifest | {"shards": dict(ChainMap(*shards))})
                self.published_step = step
                self.folder.update_status(saved_step=step)
                self.prune(plan)

        try:
            ranks.from_main(self.claim.check)
            ranks.from_main(partial(publish, ranks.each(write_shard)))
        except UserError:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        self.published_step = step

    def prune(self, plan: Plan) -> None:
        options, steps = plan.checkpoint, checkpoint.published(self.folder.checkpoints)
        protected = self.milestones | {step for step in steps if options.milestones and step % options.milestones == 0}
        chosen = {best_step(self.folder.metrics(), steps), CopyHistory.of(self.folder, plan.sampling).fallback(steps)}
        checkpoint.prune(self.folder.checkpoints, options.keep, protected | set(filter(None, chosen)))

    @contextmanager
    def explaining_failure(self, staging: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            advice = "Free some disk space or quota, then run the same command again."
            raise UserError(
                f"cannot write a checkpoint in {staging.parent}: {error}. {self.last_good()} {advice}"
            ) from None
