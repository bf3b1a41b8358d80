"""What W&B shows of a run folder: the names of the figures, each row's pictures, and the summary."""

import re
from pathlib import Path

from trainer.config.run import Config
from trainer.evaluation.verdict import verdict_of
from trainer.storage.best import best_step, lowest_kid_row
from trainer.storage.copy_history import CopyRecord
from trainer.storage.run_folder import EVAL_FIGURES, QUALITY_FIGURES, Row, RunFolder, lowest_error_row

LOCAL_FIGURES = ("basis", "sampling", "kid_basis", "copy_classes")
MOST_CLASS_CURVES = 20


def title_of(figure: str, config: Config) -> str:
    if figure == "step":
        return figure
    if figure == "images_per_second":
        return f"speed/{figure}"
    if figure in QUALITY_FIGURES or figure.startswith(("copy_", "best_kid")):
        return f"eval/{figure}"
    if not figure.startswith((*EVAL_FIGURES, "best_step", "best_held_out", "verdict")):
        return figure if "/" in figure else f"train/{figure}"
    # An error between latents must not share a column with errors between pixels.
    return "eval/" + (figure.replace("error", "latent_error") if config.model.autoencoder else figure)


def class_curves(row: Row) -> Row:
    """Of many classes, only those that copy. Trackers differ in the characters that they take in a name."""
    if "copy_classes" not in row or "copy_rate" not in row:
        return {}
    record = CopyRecord.of(row)
    shown = record.copy_classes if len(record.copy_classes) <= MOST_CLASS_CURVES else record.copying_classes
    rates = {re.sub(r"[^\w-]", "_", name)[:100]: tally.rate for name, tally in list(shown.items())[:MOST_CLASS_CURVES]}
    return {"copy_rate_worst": record.worst_rate} | {f"copy_rate_of_{name}": rate for name, rate in rates.items()}


def titled(row: Row, config: Config) -> Row:
    row = row | class_curves(row)
    return {title_of(figure, config): value for figure, value in row.items() if figure not in LOCAL_FIGURES}


def pictures_of(row: Row, rows: list[Row], folder: RunFolder, config: Config) -> dict[str, Path]:
    """The files that belong to one of the rows. They need not exist."""
    if not config.shares_previews:
        return {}
    pictures = {"grid": folder.preview(row["step"])}
    if row["step"] == config.steps:
        pictures |= {name: folder.picture(name) for name in ("final", "trajectory")}
        pictures["animation"] = folder.animation
        if config.wandb.upload_data:
            pictures["described"] = folder.picture("described")
    # Each check replaces the picture of the neighbours, so it belongs to the latest alone.
    measured = (each for each in reversed(rows) if "copy_rate" in each or "train_error" in each)
    if config.wandb.upload_data and row is next(measured, None):
        pictures |= {name: folder.picture(name) for name in ("real", "neighbours")}
    return pictures


def summary_of(rows: list[Row]) -> Row:
    summary: Row = {"verdict": verdict_of(rows)}
    if step := best_step(rows):
        summary["best_step"] = step
    for name, best in (("held_out_error", lowest_error_row(rows)), ("kid", lowest_kid_row(rows))):
        if best:
            summary[f"best_{name}"] = best[name]
    return summary
