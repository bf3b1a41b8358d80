"""Finds samples that are near-copies of a training image, with no download.

A small distance alone proves nothing, since a blurry sample is near everything. A copy is much nearer to one training
image than to that image's rivals (Carlini et al. 2023, section 5.1), so the score is the distance to the nearest over
the mean distance to the next ten. Real images that the model has not seen show what score is normal.
"""

from dataclasses import dataclass

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from trainer.data.batches import Examples
from trainer.data.neighbours import nearest, twin_distance
from trainer.data.pictures import grid

SIDE, RIVALS, MOST_TWINS = 32, 10, 64
CALIBRATION_IMAGES, FEWEST_HELD_OUT = 256, 4
THRESHOLD_SHARE = 0.5
"""A copy scores below this share of the unseen images' median."""


@dataclass(frozen=True)
class Copies:
    scores: np.ndarray
    threshold: float
    false_alarm_rate: float
    """The share of the unseen real images that count as copies."""
    neighbours: np.ndarray
    """Index of each sample's nearest training image."""
    mirrored: np.ndarray

    @property
    def rate(self) -> float:
        return float(np.mean(self.scores < self.threshold))

    def picture(self, samples: np.ndarray, training: Examples, pairs: int = 16) -> Image:
        """The likeliest copies, each to the left of its nearest training image."""
        tiles = []
        for index in np.argsort(self.scores)[:pairs]:
            neighbour = training.array[training.rows[self.neighbours[index]]]
            tiles += [samples[index], neighbour[:, ::-1] if self.mirrored[index] else neighbour]
        return grid(np.stack(tiles), columns=8)


def scores_of(distances: Tensor, skipped: Tensor | int = 0) -> Tensor:
    """`skipped` is how many of each row's nearest images to pass over."""
    rank = torch.arange(distances.shape[1]) - skipped
    rivals = (rank >= 1) & (rank <= RIVALS)
    return (distances * (rank == 0)).sum(1) / ((distances * rivals).sum(1) / rivals.sum(-1))


def find_copies(
    samples: np.ndarray, training: Examples, held_out: Examples, device: torch.device | str = "cpu"
) -> Copies | None:
    """`training` may be shrunk to SIDE already. None if it has too few different images for a nearest to stand out."""
    twin = twin_distance(training, SIDE)
    # Short of held-out images, a training image is just as unseen to all the others but its twins.
    unseen = (held_out if len(held_out) >= FEWEST_HELD_OUT else training).spread(CALIBRATION_IMAGES)
    distances, _ = nearest(unseen, training, MOST_TWINS + RIVALS, SIDE, device)
    normal = scores_of(distances, skipped=(distances <= twin).sum(1, keepdim=True))
    if len(training) < 3 or not len(normal := normal[normal.isfinite()]):
        return None
    threshold = THRESHOLD_SHARE * normal.median().item()
    queries = Examples(samples, np.arange(len(samples)), np.full(len(samples), -1))
    distances, codes = nearest(queries, training, RIVALS + 1, SIDE, device)
    # A picture that the data holds many times has only its twins for rivals, so a twin of it is a copy outright.
    scores = torch.where(distances[:, 0] <= twin, 0, scores_of(distances))
    neighbours, mirrored = np.divmod(codes[:, 0].numpy(), 2)
    return Copies(scores.numpy(), threshold, (normal < threshold).float().mean().item(), neighbours, mirrored)
