"""From a config to a denoiser, and from a stored model to a pipeline."""

import logging
import os
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from trainer import hardware
from trainer.config.model import DiffusionConfig
from trainer.config.run import Config
from trainer.diffusion.denoiser import Denoiser
from trainer.diffusion.linear_estimate import LinearEstimate
from trainer.diffusion.processes import DDPM, EDM, Process, RectifiedFlow, cosine_betas, linear_betas
from trainer.diffusion.wiener import Wiener
from trainer.errors import UserError
from trainer.extras import import_diffusers
from trainer.models.codecs import Autoencoder, Codec
from trainer.models.registry import Constructor, NetworkType
from trainer.sampling.apple_gpu import check_against_cpu
from trainer.sampling.averages import Averages
from trainer.sampling.conditions import attribute_tokens, condition_names, image_channels
from trainer.sampling.pipeline import Pipeline
from trainer.sampling.steering import ATTRIBUTE_ROWS, Steering
from trainer.sampling.text_encoder import TextEncoder
from trainer.storage.autoencoder import find_autoencoder
from trainer.storage.diffusers_format import read_autoencoder
from trainer.storage.opening import announce, open_model
from trainer.storage.saved_model import Pin, SavedModel

logger = logging.getLogger(__name__)
ATTRIBUTE_TOKEN_WIDTH = 256


def build_process(options: DiffusionConfig, shape: tuple[int, int, int]) -> Process:
    if options.process == "ddpm":
        linear = linear_betas(options.timesteps, options.beta_first, options.beta_last)
        return DDPM(linear if options.schedule == "linear" else cosine_betas(options.timesteps), options.prediction)
    assert options.noise_mean is not None
    if options.process == "wiener":
        return Wiener(options.noise_mean, options.noise_std, shape)
    return {"edm": EDM, "flow": RectifiedFlow}[options.process](options.noise_mean, options.noise_std)


def network_type(config: Config, constructor: Constructor | None = None) -> NetworkType:
    """`constructor` stands in for the code that the config names."""
    model = config.model
    if constructor is None:
        return NetworkType.named(model.kind, model.target, config.trust_code)
    if model.target is None:
        raise UserError(f"this model has Imago's own {model.kind} network, so it takes no `network`")
    return NetworkType(model.target, constructor)


def build_codec(source: str | None, pin: Pin, device: torch.device) -> Codec:
    if not source:
        return Codec()
    import_diffusers()  # before a download that would be of no use
    folder, pin = find_autoencoder(source, pin)
    return Autoencoder(read_autoencoder(folder), pin["normalized"]).to(device)


def build_denoiser(config: Config, kind: NetworkType, codec: Codec, classes: tuple[str, ...]) -> Denoiser:
    shape = codec.shape(config.channels, config.image_size)
    process, options = build_process(config.diffusion, shape), config.condition
    given = image_channels(config, shape[0])
    has_tokens = bool(options.columns) and kind.takes("token_width")  # any other network gets them in its vector
    token_width = options.token_width or (ATTRIBUTE_TOKEN_WIDTH if has_tokens else None)
    ends = {
        "inputs": process.views * shape[0] + given,
        "outputs": shape[0],
        "conditions": len(condition_names(config, classes)),
    }
    shared = config.model.sizes() | {"dropout": config.model.dropout_at(1), "token_width": token_width}
    network = kind.build(ends, shared, config.model.options)
    for parameter in network.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    linear = LinearEstimate(given, shape) if given else None
    attributes = attribute_tokens(config, classes, token_width) if has_tokens and token_width else None
    denoiser = Denoiser(network, process, hardware.DTYPES[config.precision], linear, options.inpaint, attributes)
    if options.columns:
        denoiser.register_buffer("attribute_rows", torch.zeros(ATTRIBUTE_ROWS, 1 + len(options.attributes)))
    return denoiser


def leave_fp16_on_overflow(denoiser: Denoiser, inputs: Any, keywords: Any, estimate: Tensor) -> Tensor:
    """A network that was trained in bf16 or fp32 had no reason to keep its activations in fp16's range."""
    if denoiser.dtype != torch.float16 or estimate.isfinite().all():
        return estimate
    logger.warning("This model overflows in fp16, so it goes on in fp32.")
    denoiser.dtype = torch.float32
    return denoiser(*inputs, **keywords)


def build_pipeline(
    model: SavedModel, device: torch.device, precision: str, trust_code: bool, network: Constructor | None = None
) -> Pipeline:
    config = model.config.updated({"precision": precision, "trust_code": trust_code})
    codec = build_codec(model.autoencoder, model.pins.get("autoencoder", {}), device)
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers are not ours to use up
        untrained = build_denoiser(config, network_type(config, network), codec, model.classes)

    def loaded(denoiser: Denoiser, weights: dict[str, Tensor]) -> Denoiser:
        try:
            denoiser.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(
                f"the weights of {model.origin} do not fit the network that its config describes: {error}"
            ) from None
        if precision == "fp16":
            denoiser.register_forward_hook(leave_fp16_on_overflow, with_kwargs=True)
        return denoiser.to(device).eval().requires_grad_(False)

    guide = loaded(deepcopy(untrained), model.guide) if model.guide else None
    config = config if guide else config.updated({"sampling.autoguidance": 1})
    encoder = TextEncoder(source, model.pins.get("encoder", {}), device) if (source := model.encoder) else None
    denoiser = loaded(untrained, model.weights)
    steering, averages = Steering(encoder), Averages(model.ema_length, model.tracked)
    pipeline = Pipeline(
        denoiser, codec, config, model.classes, guide, origin=model.origin, steering=steering, averages=averages
    )
    check_against_cpu(pipeline, device)
    return pipeline


def device_named(name: str | torch.device | None) -> torch.device:
    if name is None or name == "auto":
        return hardware.default_device()
    try:
        device = torch.device(name)
        hardware.default_device(device.type)  # which refuses a GPU that is not there
    except RuntimeError:
        raise UserError(f"`device` takes a name such as cpu, cuda, cuda:1 or mps, not {name!r}") from None
    return device


def load(
    source: str | os.PathLike[str],
    *,
    best: bool = False,
    newest: bool = False,
    device: str | torch.device | None = None,
    precision: str = "auto",
    trust_code: bool = False,
    network: Constructor | None = None,
) -> Pipeline:
    """Opens a run, a checkpoint, an export or a diffusers DDPM pipeline, by folder or Hub id, ready to `sample`.

    Of a run, it takes the newest checkpoint that does not copy its training images, and names it in the result's
    `origin`. `newest` takes the very newest, and `best` the one of lowest KID, or else of lowest held-out error.
    `trust_code` allows importing a network that the model names; `network` gives its class instead.
    """
    device = device_named(device)
    if device.type == "cpu":
        hardware.keep_freed_memory()
    model = open_model(os.fspath(source), best, newest)
    announce(model)
    return build_pipeline(model, device, hardware.resolved_precision(precision, device), trust_code, network)
