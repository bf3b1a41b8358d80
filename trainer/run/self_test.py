"""--self-test: whether this launch's ranks agree and resume, and how well they scale."""

import torch
import xxhash
from torch import Tensor

from trainer.errors import UserError
from trainer.run.trials import saved, seconds_per_step, speed, timed_steps
from trainer.text import counted, format_bytes
from trainer.training.callbacks.checkpoints import Checkpoints
from trainer.training.trainer import Trainer

TIMED_SECONDS, REPEATED_STEPS = 15, 3
# Of the distance that the weights moved. GPU kernels may add in another order each time.
REPEAT_TOLERANCE = 0.25


def self_test(trainer: Trainer, checkpoints: Checkpoints) -> dict[str, str]:
    steps, together = timed_steps(trainer, TIMED_SECONDS)
    results = {
        "Speed": speed(trainer, together),
        "Ranks": check_ranks(trainer),
        "Resume": check_resume(trainer, checkpoints),
    }
    # Last, because it leaves the ranks with different weights.
    return results | {"Scaling": scaling(trainer, steps, together)} if trainer.ranks.count > 1 else results


def fingerprint(trainer: Trainer) -> int:
    """Without buffers: running statistics, such as a BatchNorm's, are each rank's own."""
    digest, tensors = xxhash.xxh3_64(), trainer.learner.tensors()
    for name in sorted(tensors.keys() - trainer.learner.buffer_names()):
        digest.update(tensors[name].cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.intdigest()


def check_ranks(trainer: Trainer) -> str:
    first, *others = trainer.ranks.gathered(fingerprint(trainer))
    if differing := [str(rank) for rank, other in enumerate(others, 1) if other != first]:
        raise UserError(
            f"self-test failed: after {trainer.step} steps, rank 0 and rank {', '.join(differing)} disagree"
        )
    if not others:
        return "only one was launched, so none was compared"
    steps = counted(trainer.step, "step")
    return f"all {trainer.ranks.count} hold the same weights, EMA and optimizer state after {steps}"


def check_resume(trainer: Trainer, checkpoints: Checkpoints) -> str:
    checkpoint, before = saved(trainer, checkpoints), fingerprint(trainer)

    def weights() -> Tensor:
        return torch.cat([parameter.detach().cpu().flatten() for parameter in trainer.denoiser.parameters()])

    def weights_after_some_steps() -> Tensor:
        seconds_per_step(trainer, REPEATED_STEPS)
        return weights()

    start, expected = weights(), weights_after_some_steps()
    trainer.restore(checkpoint)
    if not all(trainer.ranks.gathered(fingerprint(trainer) == before)):
        raise UserError("self-test failed: a rank read back another state than the one that was saved")
    error = max(trainer.ranks.gathered(torch.dist(weights_after_some_steps(), expected).item()))
    moved = torch.dist(start, expected).item()
    if not error < REPEAT_TOLERANCE * moved:
        raise UserError(f"self-test failed: {REPEATED_STEPS} steps from a checkpoint did not repeat the original ones")
    outcome = f"within {error / moved:.2%} of their effect" if error else "bit for bit"
    return f"every rank read the checkpoint, and {REPEATED_STEPS} steps from it repeated {outcome}"


def scaling(trainer: Trainer, steps: int, together: float) -> str:
    """The main rank repeats its share of the work while the others idle, and exchanges no gradients."""
    ranks = trainer.ranks.count
    with trainer.learner.exchange.paused():
        alone = trainer.ranks.from_main(lambda: seconds_per_step(trainer, steps))
    weights = sum(parameter.numel() for parameter in trainer.denoiser.parameters() if parameter.requires_grad)
    gradient_bytes = weights * (2 if trainer.plan.compress_gradients else 4)
    return (
        f"{ranks} ranks train {ranks * alone / together:.2f}× as many images a second as one "
        f"({alone / together:.0%} efficiency), with {format_bytes(gradient_bytes)} of gradients a step"
    )
