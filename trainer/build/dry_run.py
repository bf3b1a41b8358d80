"""--dry-run: what the whole run would take, from a few of its steps."""

import shutil
import time

from trainer import hardware
from trainer.build.trial import Trial
from trainer.config.pacing import FINAL_COUNTS, FULL_SAMPLES, review_steps, steps_in_time, with_intervals
from trainer.config.run import Config
from trainer.pipeline import Pipeline
from trainer.text import counted, format_bytes

TIMED_SECONDS = 5


def dry_run(trial: Trial) -> dict[str, str]:
    run, config, device = trial.run, trial.config, trial.state.accelerator.device
    step_seconds = max(trial.ranks.gathered(trial.seconds_per_step(trial.steps_in(TIMED_SECONDS))))
    if not config.steps:
        config = with_intervals(config.updated({"steps": steps_in_time(config, run.facts, step_seconds)}), run.facts)
    assert config.steps
    started = time.monotonic()
    checkpoint_bytes = sum(file.stat().st_size for file in trial.saved().path.iterdir())
    save_seconds = time.monotonic() - started
    trial.ranks.from_main(lambda: draw_largest_batch(trial.state.pipeline, config))
    memory = max(trial.ranks.gathered(hardware.peak_memory(device)))

    seconds = step_seconds * (config.steps + review_steps(config, run.facts))
    kept, free = most_checkpoints(config), shutil.disk_usage(run.folder.path).free
    return {
        "Speed": trial.speed(step_seconds),
        "Memory": f"{format_bytes(memory)} of {'GPU' if device.type == 'cuda' else 'main'} memory a rank, at its peak",
        "Time": f"about {seconds / 3600:.3g} hours ({seconds / 60:,.1f} minutes) for {counted(config.steps, 'step')}, "
        "with previews and evaluation",
        "Saves": f"{format_bytes(checkpoint_bytes)} each, written and read back in {save_seconds:.2g} s; training "
        "goes on while one is written",
        "Disk": f"up to {format_bytes(kept * checkpoint_bytes)} in {counted(kept, 'checkpoint')}, with "
        f"{format_bytes(free)} free; {format_bytes(run.data.images.pixels.nbytes)} of images in the cache",
    }


def draw_largest_batch(pipeline: Pipeline, config: Config) -> None:
    """Previews and evaluation need memory of their own, whatever --batch and --accumulate are."""
    final = FINAL_COUNTS[0] if config.preview.final is None else config.preview.final
    count = min(pipeline.batch_size, max(config.eval.count or 0, config.preview.count, final, FULL_SAMPLES))
    with hardware.memory_advice("drawing samples. Lower --eval.count, --preview.count and --preview.final."):
        pipeline.pixels(range(count), seed=0, steps=1)


def most_checkpoints(config: Config) -> int:
    """The newest, the milestones, the best, the last that does not copy, and one that is being written."""
    assert config.steps
    options = config.checkpoint
    return options.keep + (config.steps // options.milestones if options.milestones else 0) + 3
