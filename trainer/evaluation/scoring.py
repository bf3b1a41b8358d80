"""Scores images against real ones, sharing the work among ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric

from trainer.data.cache import cache_file, caching
from trainer.data.image_set import ImageSet
from trainer.data.order import Purpose, generator
from trainer.errors import UserError
from trainer.evaluation.features import BATCH, FeatureNetwork
from trainer.ranks import Ranks
from trainer.storage.checkpoint import read_tensors, write_tensors

FEWEST_IMAGES = 4  # precision and recall look at each image's third neighbour
MOST_BY_DEFAULT = 5000


def default_count(reference: ImageSet) -> int:
    """Half of the real images, which leaves the other half to show what a perfect model would score."""
    return int(np.clip(len(reference) // 2, FEWEST_IMAGES, MOST_BY_DEFAULT))


def shuffled_rows(images: ImageSet) -> np.ndarray:
    return generator(0, Purpose.EVALUATION).permutation(len(images))


def in_shares(ranks: Ranks, count: int, size: int, work: Callable[[Sequence[int]], Any], title: str) -> np.ndarray:
    """The same chunks at any rank count, so that the result is the same too."""
    return np.concatenate(list(ranks.mapped(lambda chunk: np.asarray(work(chunk)), count, size, title)))


def features_of(ranks: Ranks, network: FeatureNetwork, pixels: np.ndarray, rows: np.ndarray) -> Tensor:
    def embed(chunk: Sequence[int]) -> Tensor:
        return network.features(np.asarray(pixels[rows[chunk]]))

    return torch.from_numpy(in_shares(ranks, len(rows), BATCH, embed, "Features"))


def cached_features(ranks: Ranks, network: FeatureNetwork, images: ImageSet, rows: np.ndarray) -> Tensor:
    # The same files give other pixels at another size or framing, so the key is of the pixels and not of the files.
    framing = f"{network.fingerprint} {images.folder.parent.name} {images.folder.name}"
    path = cache_file("features", framing.encode(), images.looks[rows].tobytes())
    cached = ranks.from_main(lambda: read_tensors(path)["features"].numpy() if path.exists() else None)
    if cached is not None:
        return torch.from_numpy(cached)
    features = features_of(ranks, network, images.pixels, rows)
    if ranks.is_main:
        with caching(path) as partial:
            write_tensors(partial, {"features": features})
    return features


def distances(candidates: Tensor, reference: Tensor) -> dict[str, Any]:
    """FID (Heusel et al. 2017), KID (Bińkowski et al. 2018), precision and recall (Kynkäänniemi et al. 2019)."""
    candidates, reference = candidates.double(), reference.double()
    fid = fid_statistics_to_metric(fid_features_to_statistics(candidates), fid_features_to_statistics(reference), False)
    # Subsets of half the images at most: subsets of all would be identical, and show no spread.
    subset = min(1000, min(len(candidates), len(reference)) // 2)
    kid = kid_features_to_metric(candidates, reference, kid_subset_size=subset, kid_subsets=100, verbose=False)
    overlap = prc_features_to_metric(candidates, reference, save_cpu_ram=True, prc_batch_size=2000, verbose=False)
    return {
        "count": len(candidates),
        "reference_count": len(reference),
        "fid": fid["frechet_inception_distance"],
        "kid": kid["kernel_inception_distance_mean"],
        "kid_std": kid["kernel_inception_distance_std"],
        "precision": overlap["precision"],
        "recall": overlap["recall"],
    }


def score(ranks: Ranks, network: FeatureNetwork, candidates: np.ndarray, reference: ImageSet) -> dict[str, Any]:
    """FID falls as the count rises, so the real-against-real figures come with ours at exactly their count."""
    if min(len(candidates), len(reference)) < FEWEST_IMAGES:
        raise UserError(f"scoring needs at least {FEWEST_IMAGES} images on each side")
    count, half = len(candidates), min(len(candidates), len(reference) // 2)
    real = cached_features(ranks, network, reference, shuffled_rows(reference)[: 2 * count])
    ours = features_of(ranks, network, candidates, np.arange(count))

    def figures() -> dict[str, Any]:
        result = {"features": network.name} | distances(ours, real[:count]) | {"real": None}
        if half >= FEWEST_IMAGES:
            result["real"] = distances(real[half : 2 * half], real[:half])
            if half < count:
                result["at_real_count"] = distances(ours[:half], real[:half])
        return result

    return ranks.from_main(figures)
