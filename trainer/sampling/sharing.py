"""A folder to share: the model, in our format, diffusers' or ONNX, with samples and a model card."""

import json
import re
import shutil
from pathlib import Path

import jinja2
import torch

from trainer.config.section import format_size
from trainer.data.ranges import described
from trainer.sampling.loading import build_pipeline
from trainer.sampling.steering import ATTRIBUTE_ROWS
from trainer.storage.copy_history import CopyHistory, CopyRecord, class_tallies, copying_classes
from trainer.storage.copy_tally import CONFIDENCE_Z, COPY_LIMIT, Tally
from trainer.storage.diffusers_format import write_pipeline
from trainer.storage.export import ONNX_SCRIPT, write_export
from trainer.storage.saved_model import SavedModel

CARD, SAMPLES = "README.md", "samples.png"
MOST_CLASSES = 100


class Code(str):
    """Text that is already safe where it stands."""


def as_text(value: object) -> str:
    """Names are the user's text, so nothing in them may act as Markdown or HTML."""
    if isinstance(value, Code):
        return value
    return re.sub(r"[^\w\s.,/%'()-]|[^\S ]|_", lambda match: f"&#{ord(match[0])};", str(value))


def measurements(model: SavedModel) -> dict[str, object]:
    """Of this very checkpoint. Of two counts of copies, the one from more samples."""
    run = model.run
    row = next((row for row in run.metrics() if row["step"] == model.step), {}) if run else {}
    scores = [score for score in run.scores() if score["step"] == model.step] if run else []
    scores = [score for score in scores if score["sampling"] == model.config.sampling.model_dump(exclude_none=True)]
    counts: list[tuple[Tally, dict[str, Tally]]] = [
        (Tally.from_figures(score), class_tallies(score))
        for score in scores
        if "copies" in score and score["copies_of"] == "the training images"
    ]
    history = CopyHistory.of(run, model.untuned or model.config.sampling, bool(model.classes)) if run else None
    if history and row.get("copy_samples") and row.get("sampling") == history.sampling:
        counts.append(((record := CopyRecord.of(row)).pooled, record.copy_classes))
    by_class: dict[str, Tally] = {}
    for name, tally in (pair for _, tallies in counts for pair in tallies.items()):
        by_class[name] = max(by_class.get(name, tally), tally, key=lambda each: each.weight)
    pooled = max((tally for tally, _ in counts), key=lambda each: each.weight, default=None)
    copying = list(copying_classes(by_class))
    is_copying = bool(copying or (pooled and pooled.is_copying))
    is_proven = all(name in by_class and by_class[name].interval[1] < COPY_LIMIT for name in model.classes)
    is_proven = is_proven and pooled is not None and pooled.interval[1] < COPY_LIMIT
    return {
        "metrics": row,
        "scores": [score for score in scores if "features" in score],
        "pooled": pooled,
        "by_class": by_class,
        "copying": copying,
        "is_copying": is_copying,
        "is_cleared": not is_copying and (is_proven or bool(history and history.is_cleared(model.step))),
        "shown_classes": sorted(model.classes, key=lambda name: name not in copying)[:MOST_CLASSES],
    }


def steering_arguments(model: SavedModel) -> str:
    """For the card's call of `sample`, each after a comma."""
    options, arguments = model.config.condition, []
    if options.takes_image:
        arguments.append('input="input.png"' + (', mask="mask.png"' if options.inpaint else ""))
    if model.classes:
        arguments.append("label=model.classes[0]")
    if options.columns:
        name, values = next(iter(options.attributes.items()))
        arguments.append(f"attributes={ {name: values[0]}!r}")
    if options.text:
        arguments.append('prompt="what to draw"')
    return "".join(f", {argument}" for argument in arguments)


def write_shared(
    model: SavedModel,
    folder: Path,
    format: str = "imago",
    licence: str | None = None,
    name: str = ".",
    trust_code: bool = False,
) -> None:
    """The card shows the folder's samples.png, or else the run's own preview of this step. Its code opens `name`."""
    diffusers, options = format == "diffusers", model.config.condition
    if diffusers:
        write_pipeline(model, folder)
    elif format == "onnx":
        from trainer.sampling.onnx_export.folder import write_onnx  # which needs the extra

        write_onnx(build_pipeline(model, torch.device("cpu"), "fp32", trust_code), folder)
    else:
        write_export(model, folder)
    # The previews of a model that takes an image show the user's own images.
    needs_samples = not options.takes_image and not (folder / SAMPLES).exists()
    if needs_samples and model.run and model.run.preview(model.step).exists():
        shutil.copyfile(model.run.preview(model.step), folder / SAMPLES)
    (height, width), factor = model.config.image_size, options.upscale or 1
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer.sampling", "."), finalize=as_text, trim_blocks=True
    )
    card = templates.get_template("model_card.md.jinja").render(
        config=model.config.shareable(),
        size=format_size(model.config.image_size),
        ranges=described(model.config.dataset.range or ()),
        input_ranges=described(options.range or ()),
        step=model.step,
        pins=model.pins,
        # diffusers adds the offset to each timestep, and the last must stay on the schedule.
        inference_steps=model.config.diffusion.timesteps - model.scheduler.get("steps_offset", 0),
        classes=() if diffusers else model.classes,
        class_counts=model.class_counts,
        has_samples=(folder / SAMPLES).exists(),
        diffusers=diffusers,
        format=format,
        script=Code((folder / ONNX_SCRIPT).read_text(encoding="utf-8")) if format == "onnx" else None,
        takes_image=options.takes_image,
        input_size=format_size((height // factor, width // factor)),
        steering=Code(steering_arguments(model)),
        attribute_rows=f"{ATTRIBUTE_ROWS:,}",
        licence=licence and Code(licence),
        location=Code(json.dumps(name)),
        z=CONFIDENCE_Z,
        **measurements(model),
    )
    (folder / CARD).write_text(card + "\n", encoding="utf-8", errors="replace")
