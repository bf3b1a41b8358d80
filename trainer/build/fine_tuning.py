"""Starting a new run from a stored model."""

import torch

from trainer.config.flags import Options
from trainer.config.layers import new_config
from trainer.config.resume import differences
from trainer.config.run import Config
from trainer.diffusion.denoiser import Denoiser
from trainer.errors import UserError
from trainer.pipeline import condition_names
from trainer.storage.saved_model import SavedModel

# The weights mean nothing under other values of these.
BINDING = (
    *(f"model.{name}" for name in ("kind", "widths", "depth", "patch", "attended", "target", "options")),
    *(f"diffusion.{name}" for name in ("process", "schedule", "timesteps", "beta_first", "beta_last", "prediction")),
    "dataset.channels",
)
INHERITED = (
    *BINDING,
    "size",
    "model.autoencoder",
    "diffusion.noise_mean",
    "diffusion.noise_std",
    "sampling.sampler",
    "sampling.steps",
)


def fine_tuning_config(given: Options, source: SavedModel) -> Config:
    binding = {name: value for name, value in given.items() if name in BINDING}
    if found := differences(source.config, binding, harmless=()):
        raise UserError(f"--init takes the network of {source.origin}, where " + "; ".join(found))
    options = source.config.options()
    inherited = {name: options[name] for name in INHERITED}
    # Weights that Adam has shaped fine-tune worse under Muon (Liu et al. 2025, section 3.5.1).
    return new_config(given, inherited | {"optimizer.kind": options["optimizer.kind"]})


def inherit_weights(denoiser: Denoiser, config: Config, classes: tuple[str, ...], source: SavedModel) -> None:
    """A class keeps its vector by name, and a new one starts as "no class". What has another shape stays fresh."""
    known = {name: row for row, name in enumerate(condition_names(source.config, source.classes))}
    weights = {}
    for key, fresh in denoiser.state_dict().items():
        stored = source.weights.get(key)
        if key.endswith("condition.vectors"):
            zero = torch.zeros_like(fresh[0])
            names = condition_names(config, classes)
            weights[key] = torch.stack([source.weights[key][known[name]] if name in known else zero for name in names])
        else:
            weights[key] = stored if stored is not None and stored.shape == fresh.shape else fresh
    denoiser.load_state_dict(weights)
