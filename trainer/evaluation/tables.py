"""The results of `imago evaluate` and `imago compare`, as text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.storage.copy_history import class_tallies
from trainer.storage.copy_tally import CONFIDENCE_Z, Tally
from trainer.text import aligned, counted, listed, printable

Result = dict[str, Any]
ROWS = {None: "samples", "bicubic": "bicubic", "at_real_count": "samples", "real": "real images"}
MOST_CLASSES = 40


def with_interval(value: float, error: float) -> str:
    decimals = 2 if CONFIDENCE_Z * error >= 0.1 else 5
    return f"{value:.{decimals}f} ± {CONFIDENCE_Z * error:.{decimals}f}"


def counts_of(row: Result) -> str:
    return f"{row['count']} : {row['reference_count']}"


def score_cells(row: Result) -> list[str]:
    return [with_interval(row["kid"], row["kid_error"]), f"{row['precision']:.2f}", f"{row['recall']:.2f}"]


def class_table(result: Result) -> list[str]:
    """Those that copy come first."""
    tallies, by_class, is_scored = class_tallies(result), result["by_class"], "features" in result
    names = sorted(by_class, key=lambda name: name not in result["copying_classes"])
    heading = ["near-copies", "95% interval", "finding", "of real images"] if tallies else []
    rows = [["class", *heading, *(["count", "KID", "precision", "recall"] if is_scored else [])]]
    for name in names[:MOST_CLASSES]:
        cells = [tally.count, tally.range, tally.finding, tally.real_count] if (tally := tallies.get(name)) else []
        if is_scored:
            cells += [counts_of(by_class[name]), *score_cells(by_class[name])] if "kid" in by_class[name] else ["-"] * 4
        rows.append([name, *cells])
    more = [f"and {len(names) - MOST_CLASSES:,} more, which --json gives"] if len(names) > MOST_CLASSES else []
    return [*aligned(rows), *more]


def fidelity(row: Result) -> str:
    return f"PSNR {row['psnr']:.2f} dB and SSIM {row['ssim']:.3f}"


def evaluation_table(result: Result, picture: Path | None = None) -> str:
    lines = []
    if "features" in result:
        rows = [["", "count", result["distance"], "KID", "precision", "recall"]]
        for key, title in ROWS.items():
            if row := result.get(key) if key else result:
                rows.append([title, counts_of(row), f"{row['fd']:.1f}", *score_cells(row)])
        lines += [f"Features: {result['features']}, against {result['reference']}", *aligned(rows)]
    if "psnr" in result:
        pairs = counted(result["pairs"], "held-out pair" if result["is_held_out"] else "pair")
        bicubic = f"; bicubic gives {fidelity(result['bicubic'])}" if "bicubic" in result else ""
        lines.append(f"Against the truths of {pairs}: {fidelity(result)}{bicubic}.")
    elif result["copy_rate"] is None:
        lines.append("Copying cannot be judged against fewer than 3 different images.")
    else:
        tally = Tally.from_figures(result)
        title = "Copy rate over all classes" if len(result["by_class"]) > 1 else "Copy rate"
        lines.append(f"{title}: {tally} are near-copies of {result['copies_of']}.")
        lines.append(f"False alarms: {tally.real_count} real images count as near-copies of the others.")
    if result["by_class"]:
        lines += ["", *class_table(result), ""]
    lines += result["remarks"]
    if picture:
        lines.append(f"The closest pairs: {picture}")
    return "\n".join(map(printable, lines)).rstrip()


def standing(result: Result) -> str:
    if result["is_best"]:
        return "lowest"
    gap, error = result["kid_above_best"], result["kid_above_best_error"]
    return f"+{with_interval(gap, error)}, {'worse' if gap > CONFIDENCE_Z * error else 'cannot tell'}"


def comparison_table(results: Sequence[Result]) -> str:
    first, remarks = results[0], []
    rows = [["", "step", first["distance"], "KID", "precision", "recall", "KID against the lowest", "near-copies"]]
    for result in results:
        tally = Tally.from_figures(result) if "copies" in result else None
        copies = f"{tally.count} ({tally.range})" if tally else "-"
        rows.append(
            [result["name"], str(result["step"]), f"{result['fd']:.1f}", *score_cells(result), standing(result), copies]
        )
        if "psnr" in result:
            remarks.append(f"{result['name']} has {fidelity(result)}.")
        if result.get("has_prompts") is False:
            remarks.append(
                f"{result['name']} had no prompts, as no captions were at hand. Those bring out more copies."
            )
        if result["copying_classes"] or (tally and tally.is_copying):
            where = f" in {listed([*map(repr, result['copying_classes'])], 5)}" if result["copying_classes"] else ""
            remarks.append(f"{result['name']} copies its training images{where}, which flatters its scores.")
        elif tally and result["copies_of"] != "the training images":
            whose = f"The training images of {result['name']} are not at hand"
            remarks.append(f"{whose}, so its near-copies are those of {result['copies_of']}.")
    if (real := first["real"]) and "at_real_count" not in first:
        rows.append(["real images", "", f"{real['fd']:.1f}", *score_cells(real), "", ""])
    remarks += dict.fromkeys(remark for result in results for remark in result["remarks"] if "precision" in remark)
    heading = f"Features: {first['features']}, against {first['reference']}, at {counts_of(first)}. Intervals are 95%."
    return "\n".join(map(printable, [heading, *aligned(rows), *remarks]))
