"""diffusers' schedulers: which of them describe a model that our DDPM process can run, and their settings."""

import inspect
import json
from pathlib import Path
from typing import Any

from trainer.config.flags import Options
from trainer.config.model import DiffusionConfig
from trainer.errors import UserError
from trainer.text import cause

CONFIG = "scheduler_config.json"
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


def read_scheduler(diffusers: Any, folder: Path, indexed: str | None, origin: str) -> tuple[Options, dict[str, Any]]:
    """Our options for its process, and its sampling settings. `indexed` is its class in the pipeline's index."""
    try:
        stored = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the {CONFIG} of {origin}: {cause(error)}") from None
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


def defaults_of(scheduler: type) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(scheduler).parameters.items()}


def refuse(unsupported: dict[str, Any], origin: str) -> None:
    if found := [feature for feature, is_present in unsupported.items() if is_present]:
        raise UserError(f"{origin} has {' and '.join(found)}, which Imago cannot load; it takes plain DDPM pipelines")


def build_scheduler(diffusers: Any, process: DiffusionConfig, settings: dict[str, Any]) -> Any:
    return diffusers.DDPMScheduler(
        num_train_timesteps=process.timesteps,
        beta_start=process.beta_first,
        beta_end=process.beta_last,
        beta_schedule=next(theirs for theirs, ours in SCHEDULES.items() if ours == process.schedule),
        prediction_type=next(theirs for theirs, ours in PREDICTIONS.items() if ours == process.prediction),
        **{"timestep_spacing": "trailing"} | settings,
    )
