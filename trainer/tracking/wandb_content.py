"""What W&B shows of a run folder: the names of the figures, each row's pictures, and the summary."""

from pathlib import Path

from trainer.config.run import Config
from trainer.evaluation.verdict import verdict_of
from trainer.storage.run_folder import EVAL_FIGURES, Row, RunFolder, best_row

LOCAL_FIGURES = ("basis", "sampling")


def title_of(figure: str, config: Config) -> str:
    if figure == "step":
        return figure
    if figure == "images_per_second":
        return f"speed/{figure}"
    if not figure.startswith((*EVAL_FIGURES, "best_step", "best_held_out", "verdict")):
        return figure if "/" in figure else f"train/{figure}"
    # An error between latents must not share a column with errors between pixels.
    return "eval/" + (figure.replace("error", "latent_error") if config.model.autoencoder else figure)


def titled(row: Row, config: Config) -> Row:
    return {title_of(figure, config): value for figure, value in row.items() if figure not in LOCAL_FIGURES}


def pictures_of(row: Row, rows: list[Row], folder: RunFolder, config: Config) -> dict[str, Path]:
    """The files that belong to one of the rows. They need not exist."""
    pictures = {"grid": folder.preview(row["step"])}
    if row["step"] == config.steps:
        pictures |= {name: folder.picture(name) for name in ("final", "trajectory")}
        pictures["animation"] = folder.animation
    # Each check replaces the picture of the neighbours, so it belongs to the latest alone.
    measured = (each for each in reversed(rows) if "copy_rate" in each or "train_error" in each)
    if config.wandb.upload_data and row is next(measured, None):
        pictures |= {name: folder.picture(name) for name in ("real", "neighbours")}
    return pictures


def summary_of(rows: list[Row]) -> Row:
    summary: Row = {"verdict": verdict_of(rows)}
    if best := best_row(rows):
        summary |= {"best_step": best["step"], "best_held_out_error": best["held_out_error"]}
    return summary
