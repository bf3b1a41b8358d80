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
from trainer.data.neighbours import nearest, shrunk, twin_distance
from trainer.data.pictures import grid

SIDE, RIVALS, MOST_TWINS = 32, 10, 64
CALIBRATION_IMAGES = 256
THRESHOLD_SHARE = 0.5
"""A copy scores below this share of the unseen images' median."""
MOST_IMAGES_IN_MEMORY = 50_000
FEWEST_FOR_ALLOWANCE, LEAST_ALLOWANCE = 1000, 0.01
SECOND_SAVE_SHARE = 0.15


@dataclass(frozen=True)
class Copies:
    samples: np.ndarray
    scores: np.ndarray
    """As shares of the unseen real images' median. NaN for a blank sample."""
    codes: np.ndarray
    """For each sample's nearest training image, 2·index + mirrored."""

    @property
    def rate(self) -> float:
        return float(np.mean(self.scores < THRESHOLD_SHARE))

    @property
    def novelty(self) -> float:
        """The median score. It sinks from 1 as samples drift towards single training images, before any is a copy."""
        scores = self.scores[np.isfinite(self.scores)]
        return float(np.median(scores)) if len(scores) else 1.0

    def __add__(self, other: "Copies") -> "Copies":
        return Copies(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))


def scores_of(distances: Tensor, skipped: Tensor | int = 0) -> Tensor:
    """`skipped` is how many of each row's nearest images to pass over."""
    rank = torch.arange(distances.shape[1]) - skipped
    rivals = (rank >= 1) & (rank <= RIVALS)
    return (distances * (rank == 0)).sum(1) / ((distances * rivals).sum(1) / rivals.sum(-1))


class CopySearch:
    def __init__(self, training: Examples, held_out: Examples, device: torch.device | str = "cpu") -> None:
        self.training = training.subset(np.argsort(training.rows))  # as they lie on disk
        self.searched = shrunk(self.training, SIDE) if len(training) <= MOST_IMAGES_IN_MEMORY else self.training
        self.device, self.twin = device, twin_distance(self.training, SIDE)
        # A training image is as unseen to all the others, but for its twins, as a held-out one is.
        parts = [shrunk(each.spread(CALIBRATION_IMAGES), SIDE).array for each in (self.training, held_out) if len(each)]
        unseen = np.concatenate(parts)
        distances, _ = nearest(unlabelled(unseen), self.searched, MOST_TWINS + RIVALS, SIDE, device)
        twins, has_content = (distances <= self.twin).sum(1, keepdim=True), ~self.is_blank(unseen)
        normal = scores_of(distances, skipped=twins)
        self.normal = normal[normal.isfinite() & has_content]
        # Simple images, such as drawn shapes, can lie so densely that any new one has a twin. A second save differs:
        # it is far nearer than the first image that is no twin.
        last = distances.shape[1] - 1
        other, beyond = distances[:, min(1, last)], distances.gather(1, twins.clamp(max=last))[:, 0]
        is_crowded = (other <= self.twin) & (other > SECOND_SAVE_SHARE * beyond) & has_content
        self.crowded_share = is_crowded[: len(parts[0])].double().mean().item()

    @property
    def can_judge(self) -> bool:
        """Not with too few different images for a nearest one to stand out."""
        return len(self.training) >= 3 and len(self.normal) > 0

    @property
    def false_alarm_rate(self) -> float:
        """The share of the unseen real images that count as copies."""
        return (self.normal < THRESHOLD_SHARE * self.normal.median()).double().mean().item()

    @property
    def allowance(self) -> float:
        """The share of copies that a perfect model would have. A small set says nothing of it."""
        rate = self.false_alarm_rate + self.crowded_share
        return rate if len(self.training) >= FEWEST_FOR_ALLOWANCE and rate >= LEAST_ALLOWANCE else 0.0

    def is_blank(self, pixels: np.ndarray) -> Tensor:
        """A twin of one flat colour has nothing in it to copy."""
        images = shrunk(unlabelled(pixels), SIDE).gather() / 255
        return (images - images.mean(dim=(1, 2), keepdim=True)).flatten(1).norm(dim=1) <= self.twin

    def find(self, samples: np.ndarray) -> Copies:
        distances, codes = nearest(unlabelled(samples), self.searched, RIVALS + 1, SIDE, self.device)
        # A picture that the data holds many times has only its twins for rivals, so a twin of it is a copy outright.
        scores = torch.where(distances[:, 0] <= self.twin, 0, scores_of(distances)) / self.normal.median()
        return Copies(samples, torch.where(self.is_blank(samples), torch.nan, scores).numpy(), codes[:, 0].numpy())

    def picture(self, copies: Copies, pairs: int = 16) -> Image:
        """The likeliest copies, each to the left of its nearest training image."""
        tiles = []
        for index in np.argsort(copies.scores)[:pairs]:
            nearest_index, is_mirrored = divmod(copies.codes[index], 2)
            neighbour = self.training.array[self.training.rows[nearest_index]]
            tiles += [copies.samples[index], neighbour[:, ::-1] if is_mirrored else neighbour]
        return grid(np.stack(tiles), columns=8)


def unlabelled(pixels: np.ndarray) -> Examples:
    return Examples(pixels, np.arange(len(pixels)), np.full(len(pixels), -1))
