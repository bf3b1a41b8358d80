"""report.html: one self-contained page of a run's curves and pictures."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import jinja2

from trainer.data.order import evenly_spaced
from trainer.evaluation.held_out import NOISE_LEVELS
from trainer.evaluation.verdict import verdict_of, warnings_of
from trainer.files import replacing
from trainer.storage.run_folder import Row, RunFolder

T = TypeVar("T")
MOST_POINTS, MOST_PREVIEWS = 400, 8
CHARTS = {
    "Denoising error": {
        "held_out_error": "held out",
        "train_error": "training",
        "held_out_error_raw": "held out, no EMA",
    },
    "Held-out error by noise level": {f"held_out_error_at_{sigma}": f"σ {sigma}" for sigma in NOISE_LEVELS},
    "Share of samples that are near-copies": {"copy_rate": "copy rate"},
    "Novelty of the samples, and regularisation": {"novelty": "novelty", "regularization": "regularisation"},
    "Training loss": {"loss": "loss"},
    "Learning rate": {"learning_rate": "learning rate"},
    "Images per second": {"images_per_second": "speed"},
}
LOGARITHMIC = ("Denoising error", "Held-out error by noise level")


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]
    """Points in the unit square."""
    ticks: dict[float, str]


def chart(title: str, rows: Sequence[Row]) -> Chart | None:
    series = {label: [(row["step"], row[key]) for row in rows if key in row] for key, label in CHARTS[title].items()}
    if not (values := [value for points in series.values() for _, value in points]):
        return None
    scale, unscale = (math.log, math.exp) if title in LOGARITHMIC else (float, float)
    low = scale(min(values)) if title in LOGARITHMIC else 0.0
    span = scale(max(values)) - low or 1.0
    lines = {
        label: [(step / rows[-1]["step"], (scale(value) - low) / span) for step, value in spread(points, MOST_POINTS)]
        for label, points in series.items()
        if points
    }
    return Chart(title, lines, {share: f"{unscale(low + share * span):.3g}" for share in (0, 0.5, 1)})


def spread(items: Sequence[T], most: int) -> list[T]:
    return [items[index] for index in evenly_spaced(len(items), most)]


def embedded(path: Path) -> str | None:
    return (
        f"data:image/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}" if path.exists() else None
    )


def write_report(folder: RunFolder, rows: Sequence[Row], facts: dict[str, str], classes: Sequence[str]) -> None:
    previews = [row["step"] for row in rows if folder.preview(row["step"]).exists()]
    templates = jinja2.Environment(loader=jinja2.PackageLoader("trainer.evaluation", "."), autoescape=True)
    page = templates.get_template("report.html").render(
        name=folder.path.resolve().name,
        facts=facts,
        classes=classes,
        step=rows[-1]["step"] if rows else 0,
        verdict=verdict_of(rows),
        is_warning=bool(warnings_of(rows)),
        charts=list(filter(None, (chart(title, rows) for title in CHARTS))),
        previews={step: embedded(folder.preview(step)) for step in spread(previews, MOST_PREVIEWS)},
        **{name: embedded(folder.picture(name)) for name in ("final", "trajectory", "real", "neighbours")},
    )
    with replacing(folder.report_file) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
