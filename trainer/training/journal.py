"""The record of a run: metrics.jsonl, the terminal, W&B and the report. Only the main rank keeps one."""

import logging
from collections.abc import Callable

from trainer.config.run import Config
from trainer.evaluation.report import write_report
from trainer.evaluation.verdict import warnings_of
from trainer.storage.run_folder import Row, RunFolder
from trainer.training.wandb_content import pictures_of, summary_of
from trainer.training.wandb_mirror import WandbMirror

logger = logging.getLogger(__name__)
HEADLINE = ("held_out_error", "train_error", "copy_rate")


class Journal:
    def __init__(
        self,
        folder: RunFolder,
        wandb: WandbMirror,
        config: Config,
        classes: tuple[str, ...],
        step: int,
        summary: Callable[[], dict[str, str]],
    ) -> None:
        self.folder, self.wandb, self.classes, self.summary = folder, wandb, classes, summary
        self.rows = folder.rewind(step, is_finished=step == config.steps)
        self.warned = set(warnings_of(self.rows))
        self.record_config(config)
        for row in self.rows:
            self.wandb.log(row, pictures_of(row, self.rows, self.folder, self.config))

    def record_config(self, config: Config) -> None:
        self.config = config
        self.folder.write_config(config)
        self.wandb.record_config(config)

    def commit(self, row: Row) -> None:
        """A step's one line, written when all its tasks are done. A resumed run repeats them if it is not there."""
        self.folder.append_metrics(row)
        self.rows.append(row)
        self.wandb.log(row, pictures_of(row, self.rows, self.folder, self.config))
        is_measured = any(name in row for name in HEADLINE)
        if is_measured:
            self.review(row)
        if is_measured or self.folder.preview(row["step"]).exists():
            write_report(self.folder, self.rows, self.summary(), self.classes)

    def review(self, row: Row) -> None:
        figures = (f"{name.replace('_', ' ')} {row[name]:.4g}" for name in HEADLINE if name in row)
        logger.info("Step %d: %s", row["step"], ", ".join(figures))
        for title, detail in warnings_of(self.rows).items():
            if title not in self.warned:
                self.warned.add(title)
                logger.warning("%s. %s", title, detail)
                self.wandb.alert(title, detail)
        self.wandb.summarise(summary_of(self.rows))
