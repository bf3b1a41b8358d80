"""The record of a run: its status, metrics.jsonl, the terminal, W&B and the report. Only the main rank writes it."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch.distributed as dist

from trainer.claim import Claim, ClaimLostError
from trainer.config.run import Plan
from trainer.errors import UserError
from trainer.evaluation.report import write_report
from trainer.evaluation.verdict import verdict_of, warnings_of
from trainer.hardware import peak_memory
from trainer.sampling.sharing import write_shared
from trainer.storage.copy_history import CopyHistory, CopyRecord, described
from trainer.storage.opening import announce, open_model
from trainer.storage.run_folder import Row, RunFolder
from trainer.tracking.wandb_content import pictures_of, summary_of
from trainer.tracking.wandb_mirror import WandbMirror
from trainer.training.callback import Callback
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)
HEADLINE = {"held_out_error": "held-out error", "train_error": "training error", "kid": "KID", "recall": "recall"}


def headline(row: Row) -> list[str]:
    figures = [f"{title} {row[name]:.4g}" for name, title in HEADLINE.items() if name in row]
    if "copy_rate" in row:
        record = CopyRecord.of(row)
        figures.append(f"near-copies in {described(record.copying_classes) or record.pooled}")
    return figures


def sentence_per_line(text: str) -> str:
    return re.sub(r"\. +", ".\n  ", text.strip())


class Record(Callback):
    """It comes first among the callbacks, so that it is left last, and records how all the others ended."""

    def __init__(
        self,
        folder: RunFolder,
        claim: Claim,
        wandb_id: str,
        describe: Callable[[], None],
        prepare: Callable[[], None],
    ) -> None:
        """`prepare` runs on all ranks, and writes whatever else the folder needs before the first step.

        `describe` writes what the report says of the run and its data.
        """
        self.folder, self.claim, self.wandb_id, self.describe, self.prepare = folder, claim, wandb_id, describe, prepare
        self.rows: list[Row] = []
        self.plan: Plan | None = None

    @contextmanager
    def running(self, trainer: Trainer) -> Iterator[None]:
        has_failed = True
        try:
            with recording_failure(self.folder):
                running = partial(self.folder.update_status, state="running", wandb_id=self.wandb_id, error=None)
                trainer.ranks.from_main(running)
                self.prepare()
                trainer.ranks.from_main(partial(self.open, trainer))
                yield
                trainer.ranks.from_main(partial(self.close, trainer))
            has_failed = False
        finally:
            # Last, because it may wait on the network, and a launcher that was told to end may not.
            if self.plan:
                self.wandb.close(has_failed)

    def open(self, trainer: Trainer) -> None:
        self.rows += self.folder.rewind(trainer.step, trainer.is_finished)
        self.warned = set(warnings_of(self.rows))
        self.wandb = WandbMirror(trainer.plan, self.folder, self.wandb_id)
        self.run(trainer)
        for row in self.rows:
            self.wandb.log(row, pictures_of(row, self.rows, self.folder, trainer.plan))

    def is_due(self, trainer: Trainer) -> bool:
        return trainer.is_main and trainer.plan is not self.plan

    def run(self, trainer: Trainer) -> None:
        """Stores the plan, whose last step can move."""
        if self.plan and self.plan.steps is None:
            logger.info("The budget comes to about %d steps.", trainer.plan.steps)
        self.plan = trainer.plan
        self.folder.write_config(self.plan)
        self.describe()
        self.wandb.record_config(self.plan)

    def on_row(self, trainer: Trainer, row: Row) -> None:
        if not trainer.is_main:
            return
        self.claim.check()
        self.folder.append_metrics(row)
        self.rows.append(row)
        self.wandb.log(row, pictures_of(row, self.rows, self.folder, trainer.plan))
        if figures := headline(row):
            logger.info("Step %d: %s", row["step"], ", ".join(figures))
            self.warn()
            self.wandb.summarise(summary_of(self.rows))
        if figures or self.folder.preview(row["step"]).exists():
            write_report(self.folder, self.rows)

    def warn(self) -> None:
        for title, detail in warnings_of(self.rows).items():
            if title not in self.warned:
                self.warned.add(title)
                logger.warning("%s. %s", title, detail)
                self.wandb.alert(title, detail)

    def close(self, trainer: Trainer) -> None:
        self.folder.update_status(
            state="stopped" if trainer.stop_reason else "finished",
            step=trainer.step,
            seconds={activity: round(spent, 3) for activity, spent in trainer.clock.items()},
            peak_memory=peak_memory(trainer.model.device),
        )
        self.folder.stop_file.unlink(missing_ok=True)
        if trainer.stop_reason:
            saved = self.folder.status().get("saved_step", 0)
            logger.info("Stopped by %s, and saved at step %d. The same command continues.", trainer.stop_reason, saved)
            return
        logger.info("%s", sentence_per_line(f"Finished at step {trainer.step}. {verdict_of(self.rows)}"))
        history = CopyHistory.of(self.folder, trainer.plan.sampling)
        if trainer.plan.regularize and not history.is_acceptable(trainer.step):
            announce(open_model(str(self.folder.path)))
        if trainer.plan.wandb.artifact:
            self.wandb.upload_model(partial(write_shared, open_model(str(self.folder.path))))


@contextmanager
def recording_failure(folder: RunFolder) -> Iterator[None]:
    """Launchers do not pass exit codes on, so the status must say it."""
    try:
        yield
    except ClaimLostError:
        raise
    except Exception as error:
        is_echo = isinstance(error, RuntimeError) and dist.is_initialized() and "gloo" in str(error)
        message = "another rank has failed or was killed, so this one stops too" if is_echo else str(error)
        with suppress(OSError):
            # The first rank to fail has the cause; the others fail because of it.
            if folder.status().get("state") != "failed":
                folder.record_failure(message)
        if is_echo:
            raise UserError(message) from None
        raise
