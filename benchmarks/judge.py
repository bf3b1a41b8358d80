"""Scores samples against held-out images on two unrelated networks, and checks that they look natural."""

from pathlib import Path

import numpy as np
import torch

from trainer import hardware
from trainer.config.dataset import DatasetConfig
from trainer.data.batches import Examples
from trainer.data.prepare import prepare
from trainer.evaluation.copies import CopySearch
from trainer.evaluation.features import FeatureNetwork, dinov2, imagenet_input
from trainer.evaluation.scoring import distances
from trainer.evaluation.tuning import MOST_VIVID, vividness
from trainer.storage.copy_history import COPY_LIMIT

RESNET = "microsoft/resnet-50"


def read(folder: Path, size: tuple[int, int], channels: int = 3) -> Examples:
    images = prepare(str(folder), size, DatasetConfig(channels=channels))
    return Examples(images.pixels, np.arange(len(images)), images.labels)


def resnet(device: torch.device) -> FeatureNetwork:
    from transformers import ResNetModel

    model = ResNetModel.from_pretrained(RESNET).to(device).eval()

    def embed(images: torch.Tensor) -> torch.Tensor:
        return model(pixel_values=imagenet_input(images.to(device), 112)).pooler_output.flatten(1)

    return FeatureNetwork(RESNET, RESNET, embed)


def is_sound(score: dict) -> bool:
    return max(score["contrast"], score["colour"]) < MOST_VIVID and score["copy_rate"] < COPY_LIMIT


def wins(ours: dict, theirs: dict) -> bool:
    return is_sound(ours) and all(ours[name] <= theirs[name] for name in ("kid", "resnet_kid"))


class Judge:
    def __init__(self, data: Path, held_out: Path, size: int, channels: int = 3) -> None:
        self.size, self.channels, device = (size, size), channels, hardware.default_device()
        self.networks = dinov2(None, self.size, device), resnet(device)
        self.training, self.held_out = self.read(data), self.read(held_out)
        self.real = self.held_out.gather().numpy()
        self.references = [network.features(self.real) for network in self.networks]
        self.search = CopySearch(self.training, self.held_out)

    def read(self, folder: Path) -> Examples:
        return read(folder, self.size, self.channels)

    def score(self, samples: np.ndarray) -> dict:
        figures = distances(self.networks[0].features(samples), self.references[0])
        scale = self.references[1].square().mean().sqrt()  # KID's kernel expects features of about unit size
        second = distances(self.networks[1].features(samples) / scale, self.references[1] / scale)
        contrast, colour = vividness(samples, self.real)
        return {name: figures[name] for name in ("kid", "kid_std", "recall")} | {
            "resnet_kid": second["kid"],
            "contrast": contrast,
            "colour": colour,
            "copy_rate": self.search.find(samples).rate,
        }

    def best_sampler(self, contender: Path) -> dict:
        folders = [folder for folder in (contender / "samples").iterdir() if folder.is_dir()]
        return self.best({folder.name: self.read(folder).gather().numpy() for folder in folders})

    def best(self, by_sampler: dict[str, np.ndarray]) -> dict:
        """By DINOv2, among the sound ones if there are any."""
        scores = [self.score(samples) | {"sampler": name} for name, samples in by_sampler.items()]
        return min(scores, key=lambda score: (not is_sound(score), score["kid"]))
