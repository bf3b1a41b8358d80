"""Finds samples that are near-copies of a training image, with no download.

A small distance alone proves nothing, since a blurry sample is near everything. A copy is much nearer to one training
image than to that image's rivals (Carlini et al. 2023, section 5.1), so the score is the distance to the nearest over
the mean distance to the next ten. Real images that the model has not seen show what score is normal.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from trainer.data.batches import Examples
from trainer.data.pictures import grid

SIDE, RIVALS, CHUNK = 32, 10, 2048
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


def thumbnails(pixels: Tensor) -> Tensor:
    height, width = pixels.shape[1:3]
    return F.adaptive_avg_pool2d(pixels.permute(0, 3, 1, 2) / 255 - 0.5, (min(height, SIDE), min(width, SIDE)))


def nearest(queries: np.ndarray, training: Examples, count: int) -> tuple[Tensor, Tensor]:
    """Distances to the nearest training images, and for each 2·index + mirrored. Memory does not grow with the set."""
    upright = torch.cat([thumbnails(part) for part in torch.from_numpy(queries).split(CHUNK)])
    views = torch.stack([upright.flatten(1), upright.flip(3).flatten(1)])
    distances, codes = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.long)
    for start in range(0, len(training), CHUNK):
        chunk = thumbnails(training.gather(slice(start, start + CHUNK))).flatten(1)
        closer, mirrored = torch.cdist(views, chunk[None]).min(dim=0)
        distances = torch.cat([distances, closer], dim=1)
        codes = torch.cat([codes, 2 * (start + torch.arange(len(chunk))) + mirrored], dim=1)
        distances, kept = distances.topk(min(count, distances.shape[1]), largest=False)
        codes = codes.gather(1, kept)
    return distances, codes


def scores_of(distances: Tensor) -> np.ndarray:
    return (distances[:, 0] / distances[:, 1 : RIVALS + 1].mean(dim=1).clamp(min=1e-6)).numpy()


def find_copies(samples: np.ndarray, training: Examples, held_out: Examples) -> Copies | None:
    """`training` holds no duplicates. None if it is too small for a nearest image to stand out."""
    if len(training) < 3:
        return None
    # Short of held-out images, a training image is just as unseen to all the others.
    is_held_out = len(held_out) >= FEWEST_HELD_OUT
    unseen = (held_out if is_held_out else training).spread(CALIBRATION_IMAGES).gather().numpy()
    distances, codes = nearest(np.concatenate([samples, unseen]), training, RIVALS + 2)
    normal = scores_of(distances[len(samples) :, 0 if is_held_out else 1 :])
    threshold = THRESHOLD_SHARE * float(np.median(normal))
    neighbours, mirrored = np.divmod(codes[: len(samples), 0].numpy(), 2)
    return Copies(
        scores_of(distances[: len(samples)]), threshold, float(np.mean(normal < threshold)), neighbours, mirrored
    )
