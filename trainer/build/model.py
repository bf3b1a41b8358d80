"""From a config to a denoiser, and from a stored model to a pipeline."""

from typing import Any

import torch
from torch import nn

from trainer.build.custom_network import build_custom_network
from trainer.config.model import DiffusionConfig
from trainer.config.run import Config
from trainer.diffusion.denoiser import Denoiser
from trainer.diffusion.processes import DDPM, EDM, Process, RectifiedFlow, cosine_betas, linear_betas
from trainer.diffusion.wiener import Wiener
from trainer.errors import UserError
from trainer.hardware import DTYPES
from trainer.models.blog_unet import BlogUNet
from trainer.models.codecs import Autoencoder, Codec
from trainer.models.transformer import Transformer
from trainer.models.unet import UNet
from trainer.pipeline import Pipeline, condition_names
from trainer.storage.autoencoder import find_autoencoder
from trainer.storage.diffusers_format import import_diffusers, read_autoencoder
from trainer.storage.pins import Pin
from trainer.storage.saved_model import SavedModel


def build_process(options: DiffusionConfig, shape: tuple[int, int, int]) -> Process:
    if options.process == "ddpm":
        linear = linear_betas(options.timesteps, options.beta_first, options.beta_last)
        return DDPM(linear if options.schedule == "linear" else cosine_betas(options.timesteps), options.prediction)
    assert options.noise_mean is not None
    if options.process == "wiener":
        return Wiener(options.noise_mean, options.noise_std, shape)
    return {"edm": EDM, "flow": RectifiedFlow}[options.process](options.noise_mean, options.noise_std)


def build_network(config: Config, inputs: int, outputs: int, conditions: int) -> nn.Module:
    model = config.model
    widths, depth, patch, dropout = model.widths or (), model.depth or 1, model.patch or 1, model.dropout_at(1)
    match model.kind:
        case "unet":
            return UNet(inputs, outputs, conditions, widths, depth, patch, dropout, model.attended or 0)
        case "blog":
            return BlogUNet(inputs, outputs, conditions, widths, dropout)
        case "dit":
            return Transformer(inputs, outputs, conditions, widths[0], depth, patch, dropout, model.checkpointing)
        case "diffusers":
            import_diffusers()
            from trainer.models.diffusers_unet import DiffusersUNet

            try:
                return DiffusersUNet(diffusers_arguments(config, inputs, outputs), conditions, dropout)
            except (TypeError, ValueError) as error:
                raise UserError(f"UNet2DModel refuses --model.options: {error}") from None
        case "custom":
            return build_custom_network(config, inputs=inputs, outputs=outputs, conditions=conditions)


def diffusers_arguments(config: Config, inputs: int, outputs: int) -> dict[str, Any]:
    """The layout of diffusers' training example, with attention at the second-lowest level."""
    widths = config.model.widths or ()
    attention = ["Attn" if level == len(widths) - 2 else "" for level in range(len(widths))]
    return {
        "in_channels": inputs,
        "out_channels": outputs,
        "block_out_channels": list(widths),
        "layers_per_block": config.model.depth,
        "down_block_types": [f"{kind}DownBlock2D" for kind in attention],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(attention)],
    } | config.model.options


def build_codec(source: str | None, pin: Pin, device: torch.device) -> Codec:
    if not source:
        return Codec()
    import_diffusers()  # before a download that would be of no use
    folder, pin = find_autoencoder(source, pin)
    return Autoencoder(read_autoencoder(folder), pin["normalized"]).to(device)


def build_denoiser(config: Config, codec: Codec, classes: tuple[str, ...]) -> Denoiser:
    shape = codec.shape(config.dataset.channels, config.image_size)
    process = build_process(config.diffusion, shape)
    network = build_network(config, process.views * shape[0], shape[0], len(condition_names(config, classes)))
    for parameter in network.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return Denoiser(network, process, DTYPES[config.precision])


def build_pipeline(model: SavedModel, device: torch.device, precision: str, trust_code: bool) -> Pipeline:
    config = model.config.updated({"precision": precision, "trust_code": trust_code})
    codec = build_codec(model.autoencoder, model.pins.get("autoencoder", {}), device)
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers are not ours to use up
        denoiser = build_denoiser(config, codec, model.classes)
    try:
        denoiser.load_state_dict(model.weights)
    except RuntimeError as error:
        raise UserError(
            f"the weights of {model.origin} do not fit the network that its config describes: {error}"
        ) from None
    return Pipeline(denoiser.to(device).eval().requires_grad_(False), codec, config, model.classes, origin=model.origin)
