"""Scores the samples that a race saved: KID on DINOv2 features against held-out images, and the copy rate.

python -m benchmarks.score RESULTS --data FIT --held-out HELD_OUT --size 64
"""

import argparse
from pathlib import Path

import numpy as np

from trainer import hardware
from trainer.config.dataset import DatasetConfig
from trainer.data.batches import Examples
from trainer.data.prepare import prepare
from trainer.evaluation.copies import CopySearch
from trainer.evaluation.features import dinov2
from trainer.evaluation.scoring import distances


class Judge:
    def __init__(self, data: Path, held_out: Path, size: int, channels: int = 3) -> None:
        self.size, self.options = (size, size), DatasetConfig(channels=channels)
        self.network = dinov2(None, self.size, hardware.default_device())
        self.training, self.held_out = self.read(data), self.read(held_out)
        self.reference = self.network.features(self.held_out.gather().numpy())

    def read(self, folder: Path) -> Examples:
        images = prepare(str(folder), self.size, self.options)
        return Examples(images.pixels, np.arange(len(images)), images.labels)

    def score(self, samples: np.ndarray) -> dict:
        figures = distances(self.network.features(samples), self.reference)
        copies = CopySearch(self.training, self.held_out).find(samples)
        return {name: figures[name] for name in ("kid", "kid_std", "fid")} | {"copy_rate": copies.rate}

    def best_sampler(self, contender: Path) -> dict:
        folders = [folder for folder in (contender / "samples").iterdir() if folder.is_dir()]
        scores = [self.score(self.read(folder).gather().numpy()) | {"sampler": folder.name} for folder in folders]
        return min(scores, key=lambda score: score["kid"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--held-out", type=Path, required=True)
    parser.add_argument("--size", type=int, required=True)
    arguments = parser.parse_args()
    judge = Judge(arguments.data, arguments.held_out, arguments.size)
    for samples in sorted(arguments.results.glob("race-*/**/samples")):
        print(samples.parent.relative_to(arguments.results), judge.best_sampler(samples.parent))


if __name__ == "__main__":
    main()
