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
from trainer import hardware
from trainer.config.dataset import DatasetConfig
from trainer.data.batches import Examples
from trainer.data.pictures import grid, save_picture
from trainer.data.prepare import prepare
from trainer.evaluation.copies import CopySearch
from trainer.evaluation.features import dinov2
from trainer.evaluation.scoring import distances

MOST_COPIES = 0.01


def read(folder: Path, size: tuple[int, int], channels: int = 3) -> Examples:
    images = prepare(str(folder), size, DatasetConfig(channels=channels))
    return Examples(images.pixels, np.arange(len(images)), images.labels)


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


class Judge:
    def __init__(self, data: Path, held_out: Path, size: int, channels: int = 3) -> None:
        self.size, self.channels = (size, size), channels
        self.network = dinov2(None, self.size, hardware.default_device())
        self.training, self.held_out = self.read(data), self.read(held_out)
        self.reference = self.network.features(self.held_out.gather().numpy())

    def read(self, folder: Path) -> Examples:
        return read(folder, self.size, self.channels)

    def score(self, samples: np.ndarray) -> dict:
        figures = distances(self.network.features(samples), self.reference)
        copies = CopySearch(self.training, self.held_out).find(samples)
        return {name: figures[name] for name in ("kid", "kid_std", "fid")} | {"copy_rate": copies.rate}

    def best_sampler(self, contender: Path) -> dict:
        folders = [folder for folder in (contender / "samples").iterdir() if folder.is_dir()]
        return self.best({folder.name: self.read(folder).gather().numpy() for folder in folders})

    def best(self, by_sampler: dict[str, np.ndarray]) -> dict:
        scores = [self.score(samples) | {"sampler": name} for name, samples in by_sampler.items()]
        return min(scores, key=lambda score: score["kid"])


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
