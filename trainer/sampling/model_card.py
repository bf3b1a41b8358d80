"""The README.md of an export."""

import json
import re
from pathlib import Path

import jinja2

from trainer.config.section import format_size
from trainer.data.ranges import described
from trainer.files import replacing
from trainer.sampling.steering import ATTRIBUTE_ROWS
from trainer.storage.copy_evidence import CopyEvidence, own_scores
from trainer.storage.copy_history import sampling_name
from trainer.storage.copy_tally import CONFIDENCE_Z
from trainer.storage.export import ONNX_SCRIPT
from trainer.storage.saved_model import SavedModel

CARD, SAMPLES = "README.md", "samples.png"
MOST_CLASSES = 100
OUTDATED = "> **The sampling options have been changed.** The samples, scores and counts of copies here are for"


class Code(str):
    """Text that is already safe where it stands."""


def as_text(value: object) -> str:
    """Names are the user's text, so nothing in them may act as Markdown or HTML."""
    if isinstance(value, Code):
        return value
    return re.sub(r"[^\w\s.,/%'()-]|[^\S ]|_", lambda match: f"&#{ord(match[0])};", str(value))


def measurements(model: SavedModel) -> dict[str, object]:
    """Of this very checkpoint, with the sampling options that it has now."""
    run, untuned = model.run, model.untuned or model.config.sampling
    row = next((row for row in run.metrics() if row["step"] == model.step), {}) if run else {}
    evidence = CopyEvidence.of(model, with_other_options=True)
    copying = evidence.copying_classes
    kid_sampling, _, _ = row.get("kid_basis", "").rpartition(" ")  # its last word names the real images
    return {
        "metrics": row,
        "has_kid": kid_sampling == sampling_name(untuned),
        "scores": [score for score in own_scores(model) if "features" in score],
        "pooled": evidence.pooled,
        "by_class": evidence.by_class,
        "copying": copying,
        "is_copying": evidence.is_copying,
        "is_cleared": evidence.is_cleared,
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


def write_card(model: SavedModel, folder: Path, format: str, licence: str | None, name: str) -> None:
    """`folder` holds the rest of the export already. The card's code opens `name`."""
    diffusers, options = format == "diffusers", model.config.condition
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


def note_changed_sampling(folder: Path, before: str, after: str) -> None:
    """An export cannot measure itself again, and its card may have been edited, so that only gains or loses a note.

    `before` and `after` are the sampling options as flags.
    """
    if before == after or not (card := folder / CARD).exists():
        return

    def note(flags: str) -> bytes:
        return f"\n{OUTDATED} `{flags}`.\n".encode()

    content = card.read_bytes()
    if OUTDATED.encode() in content:
        content = content.replace(note(after), b"")  # if they are back to what was measured
    else:
        title = re.search(rb"^# A diffusion model of .*\n", content, re.MULTILINE)
        place = title.end() if title else len(content)
        content = content[:place] + note(before) + content[place:]
    with replacing(card) as partial:
        partial.write_bytes(content)
