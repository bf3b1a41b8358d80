"""Starting a new run from a stored model."""

import logging

import torch
from torch import Tensor

from trainer.config.flags import Options, marked
from trainer.config.precedence import new_config, recipe_options
from trainer.config.run import Config
from trainer.config.section import Mark
from trainer.diffusion.denoiser import Denoiser
from trainer.errors import UserError
from trainer.run.request import differences
from trainer.sampling.pipeline import condition_names
from trainer.storage.saved_model import SavedModel

logger = logging.getLogger(__name__)
BINDING = marked(Config, Mark.BINDING)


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
    options = untuned.options() | {"model.autoencoder": source.autoencoder}
    inherited = {name: options[name] for name in marked(Config, Mark.BINDING, Mark.INHERITED)}
    if source.config.model.kind == "diffusers" and not source.classes:
        inherited["dataset.labels"] = False  # so that the result, too, is a whole DDPMPipeline
    return new_config(given, inherited)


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
        else:
            weights[key] = fresh
            if key.startswith("network.") and state is source.weights:
                logger.warning("%s has another shape in %s, so it starts afresh.", key, source.origin)
    if config.image_size != source.config.image_size:
        # What the process knows of the data belongs together, and part of it is for one size only.
        weights |= denoiser.process.state_dict(prefix="process.")
    return weights
