"""report.html: one self-contained page of a run's curves and pictures."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

import jinja2

from trainer.data.order import evenly_spaced
from trainer.evaluation.held_out import NOISE_LEVELS
from trainer.evaluation.tables import with_interval
from trainer.evaluation.verdict import findings_of, warnings_of
from trainer.files import read_json, replacing, write_json
from trainer.storage.checkpoint import MANIFEST, published
from trainer.storage.copy_counts import CopyCounts
from trainer.storage.copy_history import CopyHistory, copying_in_scores, records_of, standing_record
from trainer.storage.copy_tally import Tally
from trainer.storage.run_folder import Row, RunFolder

T = TypeVar("T")
MOST_POINTS, MOST_PREVIEWS = 400, 8
MOST_CLASSES, MOST_CLASS_LINES = 100, 5
COPIES = "Share of samples that are near-copies"
CHARTS = {
    "KID of the samples; lower is better": {"kid": "KID"},
    "Recall; higher is more varied": {"recall": "recall"},
    "Denoising error": {
        "held_out_error": "held out",
        "train_error": "training",
        "held_out_error_raw": "held out, no EMA",
    },
    "Held-out error by noise level": {f"held_out_error_at_{sigma}": f"σ {sigma}" for sigma in NOISE_LEVELS},
    COPIES: {"copy_rate": "all that were checked"},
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


def class_series(rows: Sequence[Row]) -> dict[str, list[tuple[int, float]]]:
    """Of the classes that have copied most."""
    records = records_of(rows).values()
    worst = sorted(
        ((tally.rate, name) for record in records for name, tally in record.copying_classes.items()), reverse=True
    )
    return {
        f"class {name}": [
            (record.step, record.copy_classes[name].rate) for record in records if name in record.copy_classes
        ]
        for name in list(dict.fromkeys(name for _, name in worst))[:MOST_CLASS_LINES]
    }


def chart(title: str, rows: Sequence[Row]) -> Chart | None:
    series = {label: [(row["step"], row[key]) for row in rows if key in row] for key, label in CHARTS[title].items()}
    if title == COPIES:
        series |= class_series(rows)
    if not (values := [value for points in series.values() for _, value in points]):
        return None
    scale, unscale = (math.log, math.exp) if title in LOGARITHMIC else (float, float)
    low = scale(min(values)) if title in LOGARITHMIC else min(0.0, *values)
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


def write_summary(
    folder: RunFolder, facts: dict[str, str], class_counts: dict[str, int], notes: list[str], file_notes: list[str]
) -> None:
    """What the report says of the run and its data. Only `file_notes` may name files."""
    content = {"facts": facts, "class_counts": class_counts, "notes": notes, "file_notes": file_notes}
    write_json(folder.summary_file, content)


def class_rows(counts: dict[str, int], rows: Sequence[Row], scores: Sequence[Row]) -> tuple[int | None, list[Row]]:
    """The step that was last measured, and its classes, with those that copy first."""
    step, copies = None, CopyCounts()
    if record := standing_record(rows):
        step = record.step
        copies.add_check(record)
    figures: dict[str, Row] = {}
    for score in (score for score in scores if score["step"] == step):
        copies.add_score(score, is_current=score["is_own_sampling"])
        for name, each in score["by_class"].items():
            if score["is_own_sampling"] and "kid" in each and each["count"] >= figures.get(name, each)["count"]:
                figures[name] = each
    tallies = copies.by_class
    names = sorted(counts or tallies, key=lambda name: not (name in tallies and tallies[name].is_copying))
    return step, [
        {"name": name, "images": counts.get(name), "tally": tallies.get(name), "score": figures.get(name)}
        for name in names
    ]


def older_checkpoint_warning(folder: RunFolder, rows: Sequence[Row], step: int) -> str | None:
    """A warning that commands take an older checkpoint than the newest, if they do."""
    record = records_of(rows).get(step)
    if not record or record.passes or not (config := folder.read_config()) or not config.regularize:
        return None
    history = CopyHistory.of(folder, config.sampling, rows=rows)
    if (chosen := history.choice({*published(folder.checkpoints), step})) == step:
        return None
    return (
        f"Step {step} is not cleared of copying, so commands take the checkpoint of step {chosen} unless you pass "
        "--newest. `imago sample --newest --no-copies` leaves the copies out."
    )


def last_step_without_copies(rows: Sequence[Row], scores: Sequence[Row]) -> float:
    """Later samples may show training images. Copying can have begun at any step since the check before."""
    records = records_of(rows)
    found = [step for step, record in records.items() if record.is_over_limit]
    for score in (score for score in scores if "copies" in score):
        found += [score["step"]] if score["copying_classes"] or Tally.from_figures(score).is_copying else []
    return max((step for step in records if step < min(found)), default=0) if found else math.inf


def last_step_checked(folder: RunFolder, rows: Sequence[Row]) -> float:
    """Later samples are past the safe steps, and no check of each class speaks for them. Pairs show real images."""
    if not (config := folder.read_config()) or config.condition.takes_image:
        return 0
    history, paths = CopyHistory.of(folder, config.sampling, rows=rows), published(folder.checkpoints).values()
    has_classes = any(read_json(path / MANIFEST).get("classes") for path in paths)
    passed = [step for step, each in history.records.items() if each.passes and (each.copy_classes or not has_classes)]
    return max([history.safe_steps, *passed])


@cache
def template() -> jinja2.Template:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("trainer.evaluation", "."), autoescape=True)
    return templates.get_template("report.html")


def write_report(folder: RunFolder, rows: Sequence[Row], shared_as: Path | None = None) -> None:
    """A page that is `shared_as` another file shows no training image, copy of one, or file name."""
    summary, scores, step = read_json(folder.summary_file), folder.scores(), rows[-1]["step"] if rows else 0
    last_shown = min(last_step_without_copies(rows, scores), last_step_checked(folder, rows)) if shared_as else math.inf
    previews = [row["step"] for row in rows if row["step"] <= last_shown and folder.preview(row["step"]).exists()]
    pictures = ["final", "trajectory"] if step <= last_shown else []
    if not shared_as:
        pictures += ["real", "neighbours", "described"]
    measured_step, classes = class_rows(summary.get("class_counts", {}), rows, scores)
    findings, warning_count = findings_of(rows), len(warnings_of(rows))
    record = standing_record(rows)
    later = None if record and record.is_over_limit else copying_in_scores(folder, step)
    page = template().render(
        name=folder.path.resolve().name,
        facts=summary.get("facts", {}),
        notes=summary.get("notes", []),
        file_notes=[] if shared_as else summary.get("file_notes", []),
        step=step,
        warnings=[*findings[:warning_count], *filter(None, [later, older_checkpoint_warning(folder, rows, step)])],
        findings=findings[warning_count:],
        classes=classes[:MOST_CLASSES],
        more_classes=len(classes[MOST_CLASSES:]),
        measured_step=measured_step,
        scores=[(score, Tally.from_figures(score) if "copies" in score else None) for score in scores],
        with_interval=with_interval,
        is_shared=bool(shared_as),
        hides_samples=step > last_shown,
        charts=list(filter(None, (chart(title, rows) for title in CHARTS))),
        previews={step: embedded(folder.preview(step)) for step in spread(previews, MOST_PREVIEWS)},
        **{name: embedded(folder.picture(name)) for name in pictures},
    )
    with replacing(shared_as or folder.report_file) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
