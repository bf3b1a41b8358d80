"""The steps at which a run is measured. Each is saved too, since it may turn out to be the one to hand out."""

from trainer.planning.pacing import check_steps
from trainer.planning.sizing import Workload
from trainer.training.callback import is_multiple
from trainer.training.trainer import Trainer


def is_checked(trainer: Trainer, workload: Workload) -> bool:
    """Whether this is one of the steps at which copying steers the run."""
    return not trainer.losses.skipped_in_a_row and trainer.step in check_steps(trainer.plan, workload, trainer.step)


def is_evaluated(trainer: Trainer, workload: Workload) -> bool:
    options = trainer.plan.eval
    is_periodic = is_multiple(trainer.step, options.every) and not trainer.losses.skipped_in_a_row
    return bool(options.count) and (trainer.is_finished or is_periodic or is_checked(trainer, workload))
