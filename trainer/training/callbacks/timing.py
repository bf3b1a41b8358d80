"""The steps at which a run is measured. Each is saved too, since it may turn out to be the one to hand out."""

from trainer.planning.pacing import check_steps
from trainer.planning.sizing import Workload
from trainer.training.callback import is_multiple
from trainer.training.trainer import Trainer


def is_learning(trainer: Trainer) -> bool:
    """Whether the last step had a finite gradient. It waits for the device, so it is asked last."""
    return not trainer.read_losses().skipped_in_a_row


def is_checked(trainer: Trainer, workload: Workload) -> bool:
    """Whether this is one of the steps at which copying steers the run."""
    return trainer.step in check_steps(trainer.plan, workload, trainer.step) and is_learning(trainer)


def is_evaluated(trainer: Trainer, workload: Workload) -> bool:
    options = trainer.plan.eval
    is_periodic = is_multiple(trainer.step, options.every) and is_learning(trainer)
    return bool(options.count) and (trainer.is_finished or is_periodic or is_checked(trainer, workload))
