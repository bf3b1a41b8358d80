"""Distances between two sets of features, of any size."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_fidelity.metric_fid import fid_statistics_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric

from trainer.evaluation.kid import Kid

FEWEST_IMAGES = 4  # precision and recall look at each image's third neighbour
MOST_KEPT = 10_000
Moments = dict[str, np.ndarray]
"""The features' mean `mu` and covariance `sigma`."""


@dataclass
class Features:
    """The first so many in full, for the figures that compare pairs, and of all the sums that the FD needs."""

    count: int = 0
    kept: Tensor = field(default_factory=lambda: torch.empty(0))
    total: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))
    products: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))

    @classmethod
    def of(cls, features: Tensor) -> "Features":
        (summed := cls()).add(features)
        return summed

    def add(self, features: Tensor) -> None:
        if len(self.kept) < MOST_KEPT:
            self.kept = torch.cat([self.kept, features[: MOST_KEPT - len(self.kept)]])
        precise = features.double()
        self.count += len(features)
        self.total, self.products = self.total + precise.sum(0), self.products + precise.T @ precise

    def part(self, start: int, stop: int) -> "Features":
        """All of them, or some of those that are kept."""
        return self if (start, stop) == (0, self.count) else Features.of(self.kept[start:stop])

    @property
    def moments(self) -> Moments:
        mean = self.total / self.count
        return {"mu": mean.numpy(), "sigma": ((self.products - self.total.outer(mean)) / (self.count - 1)).numpy()}

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.as_tensor(value) for name, value in vars(self).items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Features":
        return cls(int(tensors["count"]), tensors["kept"], tensors["total"], tensors["products"])


def overlap(candidates: Tensor, reference: Tensor) -> dict[str, float]:
    """Precision and recall (Kynkäänniemi et al. 2019)."""
    pair = candidates.double(), reference.double()
    found = prc_features_to_metric(*pair, save_cpu_ram=True, prc_batch_size=2000, verbose=False)
    return {name: found[name] for name in ("precision", "recall")}


def figures(ours: Features, real: Features, kid: Kid | None = None, moments: Moments | None = None) -> dict[str, Any]:
    """The Fréchet distance (Heusel et al. 2017), KID, precision and recall. `moments` stand in for the real images'."""
    distance = fid_statistics_to_metric(ours.moments, moments or real.moments, False)["frechet_inception_distance"]
    kid = kid or Kid.of(ours.kept, real.kept)
    # Subsets of half the images at most: subsets of all would be identical, and show no spread.
    subset = min(1000, min(len(ours.kept), len(real.kept)) // 2)
    subsets = kid_features_to_metric(ours.kept, real.kept, kid_subset_size=subset, kid_subsets=100, verbose=False)
    return {
        "count": ours.count,
        "reference_count": real.count,
        "fd": distance,
        "fid": distance,  # its name in release 0.1.0, whatever the network
        "kid": kid.value,
        "kid_error": kid.error,
        "kid_std": subsets["kernel_inception_distance_std"],
    } | overlap(ours.kept, real.kept)


def distances(candidates: Tensor, reference: Tensor) -> dict[str, Any]:
    return figures(Features.of(candidates), Features.of(reference))
