"""The table that a launch begins with, and that the report repeats."""

from pathlib import Path

from trainer import hardware
from trainer.config.run import Config
from trainer.config.section import format_size
from trainer.data.ranges import described
from trainer.run.inputs import Inputs
from trainer.run.run_data import RunData
from trainer.text import counted, listed
from trainer.training.trainer import Trainer

CLASSES_NAMED = 12


def summary(trainer: Trainer, inputs: Inputs) -> dict[str, str]:
    plan, data, classes = trainer.plan, inputs.data, len(trainer.model.classes)
    source = Path(plan.data).name if plan.data else "built-in butterflies"
    used = counted(len(data.listed_train), data.images.noun)
    images = f"{used} at {format_size(plan.size)} px, {len(data.held_out)} held out"
    parameters = sum(parameter.numel() for parameter in trainer.denoiser.parameters())
    budget = f"{plan.steps:,} steps" if plan.steps else f"{plan.minutes:g} minutes"
    if plan.epochs and not plan.steps:
        budget += f" or {plan.epochs:,g} epochs, whichever is less,"
    return {
        "Devices": hardware.describe(trainer.model.device, trainer.ranks.count),
        "Precision": plan.precision,
        "Data": f"{source}: {images}" + (f", {classes} classes" if classes else ""),
        **data_facts(data, plan),
        "Model": f"{plan.model.kind}, {parameters:,} parameters, {plan.diffusion.process} process",
        **({"Init": Path(plan.init).name} if plan.init else {}),
        "Training": f"{plan.recipe} recipe, {budget} at batch {plan.batch}",
    }


def data_facts(data: RunData, config: Config) -> dict[str, str]:
    """How the images were understood, so that a misreading shows before the time is spent."""
    options, facts = config.dataset, {}
    if classes := data.selection.classes:
        facts["Classes"] = listed(classes, CLASSES_NAMED)
    if given := condition_fact(config):
        facts["Condition"] = given
    facts["Mirroring"] = "on; pass --dataset.flip off if left and right matter" if options.flip else "off"
    if options.range:
        mixed = "" if config.channels in (1, 3) else "; pictures spread the channels from red to blue"
        facts["Values"] = (
            f"{counted(config.channels, 'channel')} of {options.dtype}, from {described(options.range)}{mixed}"
        )
    if options.fit == "patches":
        how = "at fixed places, as latents are encoded once" if config.model.autoencoder else "at random places"
        facts["Crops"] = f"{how}, from {counted(data.images.cut_from or 1, 'image')}"
    return facts


def condition_fact(config: Config) -> str:
    options, parts = config.condition, []
    if options.image:
        parts.append(f"the paired image from {Path(options.image).name}")
    if options.upscale:
        parts.append(f"the image at 1/{options.upscale} of its size")
    if options.inpaint:
        parts.append("the image with holes")
    for name, values in options.attributes.items():
        is_text = isinstance(values[0], str)
        parts.append(f"{name} ({listed([*map(str, values)], 6) if is_text else f'{values[0]:g} to {values[-1]:g}'})")
    if options.text:
        parts.append(f"the text of {options.text}, through {Path(options.encoder or '').name}")
    return listed(parts, between="; ")
