"""TensorBoard and MLflow, through Accelerate's trackers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from accelerate.tracking import MLflowTracker, TensorBoardTracker
from PIL import Image

from trainer.config.flags import flatten
from trainer.config.run import Config
from trainer.extras import import_extra
from trainer.storage.run_folder import Row, RunFolder
from trainer.text import cause
from trainer.tracking.wandb_content import titled
from trainer.training.callback import Callback
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)


class Tracker(Callback):
    """A tracker that fails is dropped, and training goes on."""

    def __init__(self, name: str, folder: RunFolder, run_id: str) -> None:
        self.name, self.folder, self.run_id, self.package = name, folder, run_id, import_extra(name)
        self.tracker: Any = None

    @contextmanager
    def running(self, trainer: Trainer) -> Iterator[None]:
        if trainer.is_main:
            self.attempt(partial(self.start, trainer))
        try:
            yield
        finally:
            if self.tracker:
                self.attempt(self.tracker.finish)

    def on_row(self, trainer: Trainer, row: Row) -> None:
        if self.tracker:
            self.attempt(partial(self.log, trainer, row))

    def attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            logger.warning("%s has failed (%s). Every figure is still in metrics.jsonl.", self.name, cause(error))
            self.tracker = None

    def start(self, trainer: Trainer) -> None:
        if self.name == "tensorboard":
            # This hides whatever a killed attempt logged after the checkpoint.
            self.tracker = TensorBoardTracker(self.name, self.folder.path, purge_step=trainer.step + 1)
            self.tracker.start()
            return
        query = f"tags.imago_run = '{self.run_id}'"
        earlier = self.package.search_runs(search_all_experiments=True, filter_string=query, output_format="list")
        run_id = earlier[0].info.run_id if earlier else None
        self.tracker = MLflowTracker("imago", run_id=run_id, run_name=self.folder.path.resolve().name)
        self.tracker.start()
        if not earlier:
            self.package.set_tag("imago_run", self.run_id)
            self.tracker.store_init_configuration(flatten(trainer.plan.tracked(), Config))

    def log(self, trainer: Trainer, row: Row) -> None:
        figures, step = titled(row, trainer.plan), row["step"]
        self.tracker.log({name: value for name, value in figures.items() if name != "step"}, step=step)
        is_kept_here = self.name == "tensorboard" or trainer.plan.shares_previews
        if not (is_kept_here and (preview := self.folder.preview(step)).exists()):
            return
        if self.name == "tensorboard":
            with Image.open(preview) as picture:
                self.tracker.log_images({"samples": np.array(picture.convert("RGB"))[None]}, step, dataformats="NHWC")
        else:
            self.tracker.log_artifact(str(preview), "samples")
