"""Scores the samples that benchmarks.gpu saved: KID on DINOv2 features against held-out images, and the copy rate.

python -m benchmarks.score RESULTS [RESULTS ...] --data FIT --held-out HELD_OUT
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

import trainer
from benchmarks.contenders import against, shown
from benchmarks.judge import Judge, read
from trainer.data.pictures import grid, save_picture
from trainer.evaluation.copies import CopySearch

MOST_COPIES = 0.01


def draw(run: str, count: int, data: str, file: str) -> dict:
    """Times and saves the samples of the model that a run hands out, and counts copies. None of that downloads."""
    model = trainer.load(run)
    model.pixels(range(min(count, model.batch_size)), steps=2)  # warms up
    started = time.perf_counter()
    samples = model.pixels(range(count))
    seconds, sampling = time.perf_counter() - started, model.config.sampling
    np.savez_compressed(file, **{sampling.sampler: samples})
    save_picture(grid(samples[:64], columns=8), Path(file).with_suffix(".png"))
    training = read(Path(data), model.config.image_size)
    return {
        "images_per_second": count / seconds,
        "copy_rate": CopySearch(training, training.subset(np.arange(0)), model.device).find(samples).rate,
        "samples": count,
        "sampler": f"{sampling.sampler} in {sampling.steps} steps",
        "widths": model.config.model.widths,
        "checkpoint": Path(model.origin).name,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="the --out of each command")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--held-out", type=Path, required=True)
    arguments = parser.parse_args()
    files = {file.stem: file for folder in arguments.results for file in sorted(folder.glob("*.npz"))}
    if not files:
        parser.error("there are no samples there; the parts minute, reference and rival save them")
    samples = {name: dict(np.load(file)) for name, file in files.items()}
    sides = {images.shape[1] for by_sampler in samples.values() for images in by_sampler.values()}
    if len(sides) > 1:
        parser.error(f"these samples cannot be compared: their sides are {sorted(sides)}")
    judge, scores, runs = Judge(arguments.data, arguments.held_out, *sides), {}, {}
    for name, file in files.items():
        runs[name] = json.loads(file.with_name("results.json").read_text()).get(name, {})
        scores[name] = judge.best(samples[name]) | {key: runs[name].get(key) for key in ("steps", "seconds")}
        print(f"{name:42}", shown(scores[name]), flush=True)
    if ours := scores.get("minute"):
        print(f"{'the minute: copy rate':42}", shown(against(ours["copy_rate"], "under", MOST_COPIES)))
        # A reference that was cut short would be too easy to beat.
        if runs.get("reference", {}).get("finished"):
            quality = against(ours["kid"], "at most", scores["reference"]["kid"])
        else:
            quality = {"target": "at most the KID of a finished reference", "verdict": "not measured"}
        print(f"{'the minute: KID':42}", shown(quality))


if __name__ == "__main__":
    main()
