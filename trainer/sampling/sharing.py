"""A folder to share: the model, in our format or diffusers', with samples and a model card."""

import re
import shutil
from pathlib import Path

import jinja2

from trainer.config.section import format_size
from trainer.storage.diffusers_format import write_pipeline
from trainer.storage.export import write_export
from trainer.storage.saved_model import SavedModel

CARD, SAMPLES = "README.md", "samples.png"


def as_text(value: object) -> str:
    """Names are the user's text, so nothing in them may act as Markdown or HTML."""
    return re.sub(r"[^\w\s.,/-]|[^\S ]|_", lambda match: f"&#{ord(match[0])};", str(value))


def write_shared(model: SavedModel, folder: Path, diffusers: bool = False) -> None:
    """The card shows the folder's samples.png, or else the run's own preview of this step."""
    if diffusers:
        write_pipeline(model, folder)
    else:
        write_export(model, folder)
    if model.run and model.run.preview(model.step).exists() and not (folder / SAMPLES).exists():
        shutil.copyfile(model.run.preview(model.step), folder / SAMPLES)
    rows = [row for row in model.run.metrics() if row["step"] == model.step] if model.run else []
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer.sampling", "."), finalize=as_text, trim_blocks=True
    )
    card = templates.get_template("model_card.md.jinja").render(
        config=model.config.shareable(),
        size=format_size(model.config.image_size),
        step=model.step,
        pins=model.pins,
        # diffusers adds the offset to each timestep, and the last must stay on the schedule.
        inference_steps=model.config.diffusion.timesteps - model.scheduler.get("steps_offset", 0),
        classes=() if diffusers else model.classes,
        metrics=rows[0] if rows else {},
        has_samples=(folder / SAMPLES).exists(),
        diffusers=diffusers,
    )
    (folder / CARD).write_text(card + "\n", encoding="utf-8", errors="replace")
