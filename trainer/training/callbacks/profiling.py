"""--profile: a trace of some steps of the main rank, for Perfetto or chrome://tracing."""

import logging
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from typing import Any

from torch import profiler

from trainer.files import replacing
from trainer.storage.run_folder import Row, RunFolder
from trainer.training.callback import Callback
from trainer.training.clock import UNTIMED_STEPS
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass
class Profile(Callback):
    folder: RunFolder
    steps: int
    recording: profiler.profile | None = field(default=None, init=False)
    first_step: int = field(default=0, init=False)

    def running(self, trainer: Trainer) -> AbstractContextManager[Any]:
        return closing(self)

    def is_due(self, trainer: Trainer) -> bool:
        # It waits until --minutes has become a step count, which the profiler's overhead would distort.
        return self.steps > 0 and trainer.plan.steps is not None and trainer.step >= trainer.first_step + UNTIMED_STEPS

    def run(self, trainer: Trainer) -> Row:
        self.first_step = self.first_step or trainer.step
        if trainer.step >= self.first_step + self.steps or trainer.is_finished:
            self.steps = 0
            trainer.ranks.from_main(self.close)
        elif trainer.ranks.is_main and not self.recording:
            self.recording = profiler.profile(record_shapes=True)
            self.recording.start()
        return {}

    def close(self) -> None:
        """Also ends a trace that a stop has cut short."""
        if recording := self.recording:
            self.recording = None
            recording.stop()
            path = self.folder.trace(self.first_step)
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as partial:
                recording.export_chrome_trace(str(partial))
            logger.info("Wrote the trace %s, which ui.perfetto.dev opens.", path)
