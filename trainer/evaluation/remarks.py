"""What a reader of `imago evaluate`'s figures could get wrong."""

from typing import Any

from trainer.storage.copy_history import class_tallies, copying_classes, described
from trainer.storage.copy_tally import CONFIDENCE_Z, Tally

PRECISION_MARGIN = 0.05


def is_flattered_by_precision(result: dict[str, Any]) -> bool:
    """Its precision is about the real images' or more, though the KID or the recall shows that it is worse."""
    ours, real = result.get("at_real_count", result), result["real"]
    if real is None:
        return ours["recall"] < ours["precision"] / 2
    is_worse = ours["kid"] > CONFIDENCE_Z * ours["kid_error"] or ours["recall"] < real["recall"] / 2
    return is_worse and ours["precision"] >= real["precision"] - PRECISION_MARGIN


def remarks_on(result: dict[str, Any]) -> list[str]:
    remarks = []
    copying = copying_classes(class_tallies(result))
    if copying:
        remarks.append(f"Near-copies of {result['copies_of']} were found in {described(copying)}.")
    if result.get("has_prompts") is False:
        remarks.append(
            "No captions were at hand, so the samples had no prompt. A training caption brings out more copies."
        )
    if "features" not in result:
        return remarks
    if copying or ("copies" in result and Tally.from_figures(result).is_copying):
        remarks.append("Copies are real images, so they flatter every score here.")
    if is_flattered_by_precision(result):
        remarks.append(
            "The high precision does not mean that the samples look real: blurry or uniform ones fall amid the real "
            "images, and can outscore them. Go by KID and recall."
        )
    if "bicubic" in result:
        remarks.append("PSNR and SSIM favour blur, since any detail that is invented lies a little off. KID does not.")
    if result["has_given_statistics"]:
        remarks.append("The first row's FID is against --statistics; all else is against the real images.")
    return remarks
