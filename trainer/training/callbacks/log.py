"""The progress bar, and the row of losses and speed."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from trainer.progress import Progress
from trainer.storage.run_folder import Row
from trainer.training.callback import Callback, is_multiple
from trainer.training.trainer import Trainer


class Log(Callback):
    @contextmanager
    def running(self, trainer: Trainer) -> Iterator[None]:
        self.last_step, self.last_seconds = trainer.step, 0.0
        with closing(Progress("Step", trainer.plan.steps, trainer.step)) as self.progress:
            yield

    def is_due(self, trainer: Trainer) -> bool:
        return True

    def run(self, trainer: Trainer) -> Row:
        plan, step = trainer.plan, trainer.step
        self.progress.total = plan.steps
        self.progress.advance(step - self.progress.done)
        if not (trainer.is_finished or is_multiple(step, plan.log.every)):
            return {}
        losses = trainer.read_losses()
        row = losses.means() | {
            "learning_rate": trainer.learning_rate(step - 1),
            "epoch": step * plan.batch / len(trainer.examples),
            "skipped_steps": losses.skipped,
            "regularization": trainer.regularization,
        }
        if step > self.last_step:
            seconds = trainer.clock.training - self.last_seconds
            row["images_per_second"] = (step - self.last_step) * plan.batch / seconds
        self.last_step, self.last_seconds = step, trainer.clock.training
        note = f"loss {row['loss']:.4f}" if "loss" in row else "no finite loss"
        self.progress.describe(f"{note}, {losses.skipped} steps skipped" if losses.skipped else note)
        return row
