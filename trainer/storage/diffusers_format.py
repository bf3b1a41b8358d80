"""diffusers' DDPM pipelines and autoencoders, in and out. Only safetensors are read, and no remote code is run."""

import inspect
import json
from collections.abc import Container
from pathlib import Path
from typing import Any

from trainer.config.flags import validate
from trainer.config.run import Config
from trainer.errors import UserError
from trainer.extras import import_diffusers
from trainer.storage.diffusers_scheduler import build_scheduler, read_scheduler, refuse
from trainer.storage.saved_model import SavedModel

INDEX = "model_index.json"
UNET = "network.unet."
# These have options of their own, or are fixed by the wrapper.
NOT_PASSED_ON = ("sample_size", "in_channels", "out_channels", "block_out_channels", "layers_per_block", "dropout")
CLASS_SETTINGS = ("class_embed_type", "num_class_embeds")


def pretrained(kind: str, folder: Path) -> Any:
    try:
        if (found := json.loads((folder / "config.json").read_bytes()).get("_class_name")) != kind:
            raise ValueError(f"it is a {found}")
        return getattr(import_diffusers(), kind).from_pretrained(folder, use_safetensors=True).float()
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} holds no {kind} with safetensors weights: {error}") from None


def read_autoencoder(folder: Path) -> Any:
    vae = pretrained("AutoencoderKL", folder)
    for name in ("latents_mean", "latents_std"):
        if (values := vae.config[name]) is not None and len(values) != vae.config.latent_channels:
            raise UserError(f"the {name} of {folder} does not have one value for each latent channel")
    return vae


def read_pipeline(folder: Path, origin: str) -> SavedModel:
    # Older pipelines keep all their parts in one folder.
    unet_folder, scheduler_folder = (
        folder / part if (folder / part).is_dir() else folder for part in ("unet", "scheduler")
    )
    parts = json.loads((folder / INDEX).read_bytes())
    _, scheduler = parts.get("scheduler") or (None, None)
    process, settings = read_scheduler(import_diffusers(), scheduler_folder, scheduler, origin)
    unet = pretrained("UNet2DModel", unet_folder)
    network = unet.config
    unsupported = {
        "an autoencoder": "vae" in parts or "vqvae" in parts,
        "class embeddings": any(network.get(name) for name in CLASS_SETTINGS),
        "a learned variance": network.in_channels != network.out_channels,
        f"{network.time_embedding_type} time embeddings": network.time_embedding_type != "positional",
    }
    refuse(unsupported, origin)
    passed_on = {name for name in network if not name.startswith("_")} - {*NOT_PASSED_ON, *CLASS_SETTINGS}
    options = {
        "recipe": "diffusers",
        "size": network.sample_size,
        "dataset.channels": network.in_channels,
        "model.kind": "diffusers",
        "model.widths": network.block_out_channels,
        "model.depth": network.layers_per_block,
        "model.options": {name: network[name] for name in sorted(passed_on) if name in unet_parameters(unet)},
        "optimizer.kind": "adamw",
        **process,
        "sampling.sampler": "ddim",
        "sampling.steps": 50,
    }
    weights = {UNET + name: tensor for name, tensor in unet.state_dict().items()}
    return SavedModel(validate(Config, options), classes=(), weights=weights, step=0, origin=origin, scheduler=settings)


def unet_parameters(unet: Any) -> Container[str]:
    """Old configs carry keys that today's class no longer takes."""
    return inspect.signature(type(unet).__init__).parameters


def check_exportable(config: Config) -> None:
    if (config.model.kind, config.diffusion.process, config.model.autoencoder) != ("diffusers", "ddpm", None):
        raise UserError(
            f"diffusers has no pipeline for this model ({config.model.kind} network, {config.diffusion.process} process"
            f"{', latents' * bool(config.model.autoencoder)}); a run of --recipe diffusers would export"
        )


def write_pipeline(model: SavedModel, arguments: dict[str, Any], folder: Path) -> None:
    """A DDPMPipeline takes no condition, so this is the model as it is without a class or an augmentation."""
    diffusers = import_diffusers()
    height, width = model.config.image_size
    unet = diffusers.UNet2DModel(**arguments, sample_size=height if height == width else (height, width))
    unet.load_state_dict(
        {name.removeprefix(UNET): each for name, each in model.weights.items() if name.startswith(UNET)}
    )
    scheduler = build_scheduler(diffusers, model.config.diffusion, model.scheduler)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(folder)
