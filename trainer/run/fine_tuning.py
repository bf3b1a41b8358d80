"""Starting a new run from a stored model."""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.config.flags import Options, marked
from trainer.config.precedence import new_config, recipe_options
from trainer.config.run import Config
from trainer.config.section import Mark
from trainer.diffusion.denoiser import Denoiser
from trainer.errors import UserError
from trainer.run.request import differences
from trainer.sampling.conditions import condition_names
from trainer.storage.saved_model import SavedModel

logger = logging.getLogger(__name__)
BINDING = marked(Config, Mark.BINDING)
IMAGE_OPTIONS = "condition.image", "condition.upscale", "condition.inpaint"


def check_binding(asked: Options, source: SavedModel) -> None:
    binding = {name: value for name, value in asked.items() if name in BINDING}
    if "autoencoder" in source.pins:
        binding.pop("model.autoencoder", None)  # it is compared by content when it is opened
    if source.config.model.patch is None:  # a network without these has no use for them
        binding |= {"model.patch": None, "model.attended": None}
    if found := differences(source.config, binding, harmless=()):
        raise UserError(f"--init takes the network of {source.origin}, where " + "; ".join(found))


def fine_tuning_config(given: Options, source: SavedModel) -> Config:
    check_binding(recipe_options(given.get("recipe", "default")) | given, source)
    # What was chosen for the source's own data says nothing of the new.
    untuned = source.config.with_sampling((source.untuned or source.config.sampling).model_dump())
    options = untuned.options() | {"model.autoencoder": source.autoencoder, "condition.encoder": source.encoder}
    inherited = {name: options[name] for name in marked(Config, Mark.BINDING, Mark.INHERITED)}
    if source.config.model.kind == "diffusers" and not source.classes:
        inherited["dataset.labels"] = False  # so that the result, too, is a whole DDPMPipeline
    if any(given.get(name) for name in IMAGE_OPTIONS):
        inherited = {name: value for name, value in inherited.items() if name not in IMAGE_OPTIONS}
    config = new_config(given, inherited)
    if source.config.condition.image and not config.condition.takes_image:
        raise UserError(f"{source.origin} works on paired images, so its fine-tune needs --condition.image too")
    if config.condition.image_kind != source.config.condition.image_kind:  # these suit what the source was given
        config = config.updated(
            {name: None for name in ("diffusion.noise_mean", "sampling.sigma_min") if name not in given}
        )
    return config


def inherited_weights(
    denoiser: Denoiser, config: Config, classes: tuple[str, ...], source: SavedModel, state: dict[str, Tensor]
) -> dict[str, Tensor]:
    """`state`, fitted to the denoiser. A class keeps its vector by name, and a new one starts as no class."""
    known = {name: row for row, name in enumerate(condition_names(source.config, source.classes))}
    weights = {}
    for key, fresh in denoiser.state_dict().items():
        stored = state.get(key)
        if key.endswith("condition.vectors"):
            zero = torch.zeros_like(fresh[0], device="cpu")
            names = condition_names(config, classes)
            weights[key] = torch.stack([state[key][known[name]] if name in known else zero for name in names])
        elif stored is not None and stored.shape == fresh.shape:
            weights[key] = stored
        elif stored is not None and stored.ndim == fresh.ndim == 4 and stored[:, 0].shape == fresh[:, 0].shape:
            # The first layer, where the channels of a given image come last. It starts by ignoring new ones.
            weights[key] = F.pad(stored, (0, 0, 0, 0, 0, fresh.shape[1] - stored.shape[1]))
        else:
            weights[key] = fresh
            if key.startswith("network.") and stored is not None and state is source.weights:
                logger.warning("%s has another shape in %s, so it starts afresh.", key, source.origin)
    # What the denoiser knows of the data belongs together, and part of it is for one size and one kind of input only.
    is_alike = config.image_size == source.config.image_size and not (
        config.condition.takes_image or source.config.condition.takes_image
    )
    refitted = ("attribute",) if is_alike else ("attribute", "process.", "linear.")
    return weights | {key: fresh for key, fresh in denoiser.state_dict().items() if key.startswith(refitted)}
