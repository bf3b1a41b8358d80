"""Writes checkpoints in the background: every rank its shard, then the main rank the manifest."""

import shutil
import time
import uuid
from collections import ChainMap
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from trainer.claim import Claim
from trainer.config.training import CheckpointConfig
from trainer.errors import UserError
from trainer.files import flush
from trainer.ranks import Ranks
from trainer.storage import checkpoint
from trainer.storage.copy_history import CopyHistory
from trainer.storage.run_folder import RunFolder
from trainer.training.state import TrainState

SECONDS_TO_FINISH_AFTER_FAILURE = 120


def share_of(tensors: dict[str, Tensor], rank: int, ranks: int) -> dict[str, Tensor]:
    """Ranks hold the same state, so each tensor goes to whichever has least to write so far."""
    loads, share = [0] * ranks, {}
    for name in sorted(tensors, key=lambda name: (-tensors[name].nbytes, name)):
        owner = loads.index(min(loads))
        loads[owner] += tensors[name].nbytes
        if owner == rank:
            share[name] = tensors[name]
    return share


class Saver:
    def __init__(self, folder: RunFolder, claim: Claim, ranks: Ranks, provenance: dict[str, Any], step: int) -> None:
        self.folder, self.claim, self.ranks, self.provenance = folder, claim, ranks, provenance
        self.background_ranks = Ranks()
        self.attempt = ranks.from_main(lambda: uuid.uuid4().hex[:8])
        self.milestones = ranks.from_main(lambda: checkpoint.milestones(folder.checkpoints))
        self.writing: Future[None] | None = None
        self.step = self.published_step = step
        self.saved_at = time.monotonic()

    def save(self, state: TrainState) -> None:
        """Training waits only for the copy to host memory. All ranks must call it."""
        if state.step == self.step:
            return
        self.wait()
        state.read_losses(self.ranks)
        if state.watch.is_exploding:  # such weights must not push the good checkpoints out
            return
        share = share_of(state.tensors(), self.ranks.index, self.ranks.count)
        snapshot = {name: tensor.to("cpu", copy=True) for name, tensor in share.items()}
        manifest = {"step": state.step, "config": state.config.recorded(), "counters": state.counters()}
        # The thread ends with the save: while it lives, its OpenMP team slows a CPU's steps by a quarter.
        thread = ThreadPoolExecutor(1)
        self.writing = thread.submit(self.write, snapshot, manifest | self.provenance, state.config.checkpoint)
        thread.shutdown(wait=False)
        self.step, self.saved_at = state.step, time.monotonic()

    def has_failed(self) -> bool:
        return self.writing is not None and self.writing.done() and self.writing.exception() is not None

    def wait(self) -> None:
        if self.writing:
            self.writing.result()

    def let_finish(self) -> None:
        """Whatever else has gone wrong, a checkpoint that is on its way is still worth having."""
        if self.writing:
            wait([self.writing], timeout=SECONDS_TO_FINISH_AFTER_FAILURE)

    def last_good(self) -> str:
        path = checkpoint.checkpoint_path(self.folder.checkpoints, self.published_step)
        return f"The last good checkpoint is {path}." if self.published_step else "There is no checkpoint yet."

    def write(self, snapshot: dict[str, Tensor], manifest: dict[str, Any], options: CheckpointConfig) -> None:
        ranks, step = self.background_ranks, manifest["step"]
        staging = checkpoint.staging_path(self.folder.checkpoints, step, self.attempt)

        def write_shard() -> dict[str, str]:
            if not all(tensor.isfinite().all() for tensor in snapshot.values()):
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
                self.prune(options)

        try:
            ranks.from_main(self.claim.check)
            ranks.from_main(partial(publish, ranks.each(write_shard)))
        except UserError:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        self.published_step = step

    def prune(self, options: CheckpointConfig) -> None:
        steps = checkpoint.published(self.folder.checkpoints)
        protected = self.milestones | {step for step in steps if options.milestones and step % options.milestones == 0}
        chosen = {self.folder.best_step(steps), CopyHistory.of(self.folder.metrics()).fallback(steps)}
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
