"""How far one set of features lies from another, by torch-fidelity's formulas."""

from typing import Any

from torch import Tensor
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric

FEWEST_IMAGES = 4  # precision and recall look at each image's third neighbour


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
