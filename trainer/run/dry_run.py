"""--dry-run: what the whole run would take, from a few of its steps."""

import shutil
import time

from trainer import hardware
from trainer.config.run import Plan
from trainer.planning.pacing import CHECK_SAMPLES, FINAL_COUNTS, review_steps, steps_in_time, with_intervals
from trainer.run.run_data import RunData
from trainer.run.trials import saved, speed, timed_steps
from trainer.sampling.pipeline import Pipeline
from trainer.text import counted, format_bytes
from trainer.training.callbacks.checkpoints import Checkpoints
from trainer.training.trainer import Trainer

TIMED_SECONDS = 5


def dry_run(trainer: Trainer, checkpoints: Checkpoints, data: RunData) -> dict[str, str]:
    plan, workload, device = trainer.plan, checkpoints.workload, trainer.model.device
    _, step_seconds = timed_steps(trainer, TIMED_SECONDS)
    if not plan.steps:
        plan = with_intervals(plan.updated({"steps": steps_in_time(plan, workload, step_seconds)}), workload)
    assert plan.steps
    started = time.monotonic()
    checkpoint_bytes = sum(file.stat().st_size for file in saved(trainer, checkpoints).path.iterdir())
    save_seconds = time.monotonic() - started
    trainer.ranks.from_main(lambda: draw_largest_batch(trainer.model, plan))
    memory = max(trainer.ranks.gathered(hardware.peak_memory(device)))

    seconds = step_seconds * (plan.steps + review_steps(plan, workload))
    kept, free = most_checkpoints(plan), shutil.disk_usage(checkpoints.folder.path).free
    return {
        "Speed": speed(trainer, step_seconds),
        "Memory": f"{format_bytes(memory)} of {'GPU' if device.type == 'cuda' else 'main'} memory a rank, at its peak",
        "Time": f"about {seconds / 3600:.3g} hours ({seconds / 60:,.1f} minutes) for {counted(plan.steps, 'step')}, "
        "with previews and evaluation",
        "Saves": f"{format_bytes(checkpoint_bytes)} each, written and read back in {save_seconds:.2g} s; training "
        "goes on while one is written",
        "Disk": f"up to {format_bytes(kept * checkpoint_bytes)} in {counted(kept, 'checkpoint')}, with "
        f"{format_bytes(free)} free; {format_bytes(data.images.pixels.nbytes)} of images in the cache",
    }


def draw_largest_batch(pipeline: Pipeline, plan: Plan) -> None:
    """Previews and evaluation need memory of their own, whatever --batch and --accumulate are."""
    final = FINAL_COUNTS[0] if plan.preview.final is None else plan.preview.final
    count = min(pipeline.batch_size, max(plan.eval.count or 0, plan.preview.count, final, CHECK_SAMPLES))
    with hardware.memory_advice("drawing samples. Lower --eval.count, --preview.count and --preview.final."):
        pipeline.pixels(range(count), seed=0, steps=1)


def most_checkpoints(plan: Plan) -> int:
    """The newest, the milestones, the best, the last that does not copy, and one that is being written."""
    assert plan.steps
    options = plan.checkpoint
    return options.keep + (plan.steps // options.milestones if options.milestones else 0) + 3
