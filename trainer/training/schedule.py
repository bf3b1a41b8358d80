"""The learning rate: a linear warm-up, a plateau, and a linear fall to zero at the last step."""

from dataclasses import asdict, dataclass
from typing import Any

from trainer.config.precedence import asked_for
from trainer.config.run import Config, Plan
from trainer.storage.checkpoint import Checkpoint


@dataclass
class Schedule:
    """What has happened to a run's plan since it began. The options alone give the schedule of a fresh run."""

    warmup_from: int = 0
    """The step of a second warm-up, in a run that was made longer after its rate had begun to fall."""
    fall_from: tuple[int, float] | None = None
    """The step at which the end was moved, and the factor there, from which the fall goes on without a jump."""
    seconds: float | None = 0.0
    """Spent on training and its reviews, over all launches. A checkpoint of format 1 does not say."""
    is_winding_down: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Schedule":
        if stored := checkpoint.manifest["counters"].get("schedule"):
            return cls(**stored)
        return cls(checkpoint.manifest["config"]["optimizer"]["warmup_from"], seconds=None)

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    def spend(self, seconds: float, is_counted: bool) -> None:
        if is_counted and self.seconds is not None:
            self.seconds += seconds

    def factor(self, config: Plan, step: int) -> float:
        since = step - self.warmup_from if step >= self.warmup_from else step
        return min((since + 1) / (config.optimizer.warmup + 1), self.falling(config, step))

    def falling(self, config: Config, step: int) -> float:
        total, decay = config.steps, config.optimizer.decay
        if not (total and decay):
            return 1.0
        if self.fall_from and self.fall_from[0] <= step and self.fall_from[0] < total:
            start, height = self.fall_from
            return height * (total - step) / (total - start)
        return min(1.0, (total - step) / (decay * total))

    def move_end(self, before: Config, after: Config, step: int) -> None:
        height, self.fall_from = self.falling(before, step), None
        if min(height, self.falling(after, step)) < 1:
            self.fall_from = step, height

    def change_budget(self, before: Config, after: Config, step: int) -> None:
        if asked_for(before.budget) == asked_for(after.budget):
            return
        if before.steps and (after.steps is None or after.steps > before.steps):
            if self.falling(before, step) < 1:
                self.warmup_from = step
            self.fall_from, self.is_winding_down = None, False
