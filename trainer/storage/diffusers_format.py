"""diffusers' DDPM pipelines and autoencoders, in and out. Only safetensors are read, and no remote code is run."""

import inspect
from pathlib import Path
from typing import Any

from trainer.config.flags import Options, validate
from trainer.config.run import Config
from trainer.errors import UserError
from trainer.extras import import_diffusers
from trainer.files import read_json
from trainer.models.networks.diffusers import unet_arguments
from trainer.storage.saved_model import SavedModel

INDEX, SCHEDULER = "model_index.json", "scheduler_config.json"
UNET = "network.unet."
# These have options of their own, or are fixed by the wrapper.
NOT_PASSED_ON = ("sample_size", "in_channels", "out_channels", "block_out_channels", "layers_per_block", "dropout")
CLASS_SETTINGS = ("class_embed_type", "num_class_embeds")
SCHEDULES = {"linear": "linear", "squaredcos_cap_v2": "cosine"}
PREDICTIONS = {"epsilon": "noise", "v_prediction": "velocity", "sample": "clean"}
# Samplers of one and the same model: its network sees √ᾱ·clean + √(1-ᾱ)·noise, and the index of ᾱ among the betas.
# LCM, TCD, unCLIP and CogVideoX have betas too, but their networks are distilled or trained on other noise levels.
DDPM_SAMPLERS = (
    *("DDPM", "DDPMParallel", "DDIM", "DDIMParallel", "PNDM", "RePaint", "LMSDiscrete", "HeunDiscrete"),
    *("EulerDiscrete", "EulerAncestralDiscrete", "KDPM2Discrete", "KDPM2AncestralDiscrete", "SASolver"),
    *("DPMSolverMultistep", "DPMSolverSinglestep", "DPMSolverSDE", "DEISMultistep", "UniPCMultistep"),
)
# How a DDPMScheduler samples. Training does not depend on these, so they only pass from a pipeline to its exports.
SAMPLING_SETTINGS = (
    *("variance_type", "clip_sample", "clip_sample_range", "timestep_spacing", "steps_offset"),
    *("thresholding", "dynamic_thresholding_ratio", "sample_max_value"),
)


def pretrained(kind: str, folder: Path) -> Any:
    try:
        if (found := settings_in(folder / "config.json", str(folder)).get("_class_name")) != kind:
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


def settings_in(file: Path, origin: str) -> dict[str, Any]:
    if not (settings := read_json(file)):
        raise UserError(f"cannot read the {file.name} of {origin}: it is missing or damaged")
    return settings


def read_pipeline(folder: Path, origin: str) -> SavedModel:
    # Older pipelines keep all their parts in one folder.
    unet_folder, scheduler_folder = (
        folder / part if (folder / part).is_dir() else folder for part in ("unet", "scheduler")
    )
    parts = settings_in(folder / INDEX, origin)
    _, scheduler = parts.get("scheduler") or (None, None)
    process, settings = read_scheduler(scheduler_folder, scheduler, origin)
    unet = pretrained("UNet2DModel", unet_folder)
    network = unet.config
    unsupported = {
        "an autoencoder": "vae" in parts or "vqvae" in parts,
        "class embeddings": any(network.get(name) for name in CLASS_SETTINGS),
        "a learned variance": network.in_channels != network.out_channels,
        f"{network.time_embedding_type} time embeddings": network.time_embedding_type != "positional",
    }
    refuse(unsupported, origin)
    # Old configs carry keys that today's class no longer takes.
    passed_on = (network.keys() & defaults_of(type(unet))) - {*NOT_PASSED_ON, *CLASS_SETTINGS}
    options = {
        "recipe": "diffusers",
        "size": network.sample_size,
        "dataset.channels": network.in_channels,
        "model.kind": "diffusers",
        "model.widths": network.block_out_channels,
        "model.depth": network.layers_per_block,
        "model.options": {name: network[name] for name in sorted(passed_on)},
        "optimizer.kind": "adamw",
        **process,
        "sampling.sampler": "ddim",
        "sampling.steps": 50,
    }
    weights = {UNET + name: tensor for name, tensor in unet.state_dict().items()}
    return SavedModel(validate(Config, options), classes=(), weights=weights, step=0, origin=origin, scheduler=settings)


def read_scheduler(folder: Path, indexed: str | None, origin: str) -> tuple[Options, dict[str, Any]]:
    """Our options for its process, and its sampling settings. `indexed` is its class in the pipeline's index."""
    diffusers = import_diffusers()
    stored = settings_in(folder / SCHEDULER, origin)
    kinds = [kind for kind in (indexed, stored.get("_class_name")) if kind] or ["DDPMScheduler"]
    refuse({f"a {kind}": kind.removesuffix("Scheduler") not in DDPM_SAMPLERS for kind in kinds}, origin)

    # Old configs lack the newer keys, and the classes differ in their defaults.
    settings = defaults_of(diffusers.DDPMScheduler) | defaults_of(getattr(diffusers, kinds[0])) | stored
    schedule, prediction = settings["beta_schedule"], settings["prediction_type"]
    unsupported = {
        f"the {schedule} schedule": schedule not in SCHEDULES,
        f"{prediction} as its prediction type": prediction not in PREDICTIONS,
        "custom betas": settings["trained_betas"] is not None or settings["rescale_betas_zero_snr"],
        "flow sigmas": settings.get("use_flow_sigmas"),
        "continuous timesteps": settings.get("timestep_type") == "continuous" and prediction == "v_prediction",
    }
    refuse(unsupported, origin)
    options = {
        "diffusion.process": "ddpm",
        "diffusion.schedule": SCHEDULES[schedule],
        "diffusion.timesteps": settings["num_train_timesteps"],
        "diffusion.beta_first": settings["beta_start"],
        "diffusion.beta_last": settings["beta_end"],
        "diffusion.prediction": PREDICTIONS[prediction],
    }
    return options, {name: stored[name] for name in SAMPLING_SETTINGS if stored.get(name) is not None}


def defaults_of(kind: type) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(kind).parameters.items()}


def refuse(unsupported: dict[str, Any], origin: str) -> None:
    if found := [feature for feature, is_present in unsupported.items() if is_present]:
        raise UserError(f"{origin} has {' and '.join(found)}, which Imago cannot load; it takes plain DDPM pipelines")


def check_exportable(config: Config) -> None:
    if (config.model.kind, config.diffusion.process, config.model.autoencoder) != ("diffusers", "ddpm", None):
        raise UserError(
            f"diffusers has no pipeline for this model ({config.model.kind} network, {config.diffusion.process} process"
            f"{', latents' if config.model.autoencoder else ''}); a run of --recipe diffusers would export"
        )
    if config.condition.takes_image or config.condition.cell_columns:
        raise UserError("a DDPMPipeline takes no condition, so it cannot hold this model")
    import_diffusers()


def write_pipeline(model: SavedModel, folder: Path) -> None:
    """A DDPMPipeline takes no condition, so this is the model as it is without a class or an augmentation."""
    diffusers, network, process = import_diffusers(), model.config.model, model.config.diffusion
    channels, (height, width) = model.config.channels, model.config.image_size
    arguments = unet_arguments(channels, channels, network.widths or (), network.depth) | network.options
    unet = diffusers.UNet2DModel(**arguments, sample_size=height if height == width else (height, width))
    weights = {name.removeprefix(UNET): each for name, each in model.weights.items() if name.startswith(UNET)}
    unet.load_state_dict(weights)
    scheduler = diffusers.DDPMScheduler(
        num_train_timesteps=process.timesteps,
        beta_start=process.beta_first,
        beta_end=process.beta_last,
        beta_schedule=next(theirs for theirs, ours in SCHEDULES.items() if ours == process.schedule),
        prediction_type=next(theirs for theirs, ours in PREDICTIONS.items() if ours == process.prediction),
        **{"timestep_spacing": "trailing"} | model.scheduler,
    )
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(folder)
