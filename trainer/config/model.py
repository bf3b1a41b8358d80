"""The options that say what a model is, and how to sample from it. An option left at None is derived."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from trainer.config.section import Counts, Probability, Section

# What `auto` comes to at full strength.
MOST_DROPOUT, MOST_AUGMENTATION = 0.25, 0.5


def _json_object(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


class ModelConfig(Section):
    kind: Literal["unet", "blog", "dit", "diffusers", "custom"] = "unet"
    """The lean U-Net, the blog's U-Net, a transformer, diffusers' UNet2DModel, or your own."""
    widths: Annotated[Counts, Field(min_length=1)] | None = None
    """Channels at each level, such as 64,128,256; a single width for a transformer."""
    depth: PositiveInt | None = None
    """Blocks at each level, or in the whole transformer."""
    patch: PositiveInt | None = None
    """Side of the patches that the lean U-Net or the transformer works on."""
    attended: NonNegativeInt | None = None
    """How many of the lean U-Net's lowest levels have attention."""
    dropout: Probability | Literal["auto"] | None = None
    """Dropout rate. By default `auto`, which starts at 0 and rises when the model begins to memorise."""
    checkpointing: bool = False
    """Recompute the transformer's activations in the backward pass, to save memory."""
    target: str | None = None
    """Import path of your own network, such as my_package.networks:Tiny."""
    options: Annotated[dict[str, Any], BeforeValidator(_json_object)] = Field(default={})
    """Further arguments for your own network or for UNet2DModel, as a JSON object."""
    autoencoder: str | None = None
    """Train on the latents of this diffusers AutoencoderKL: a folder or a Hub id."""

    def dropout_at(self, strength: float) -> float:
        """It rises ahead of the augmentation, which sets the samples back more when it begins."""
        return MOST_DROPOUT * strength**0.5 if self.dropout == "auto" else self.dropout or 0.0


class DiffusionConfig(Section):
    process: Literal["wiener", "edm", "ddpm", "flow"] = "wiener"
    """How noise is mixed in and what the network predicts."""
    loss: Literal["l2", "l1"] = "l2"
    """Norm of the training error."""
    noise_mean: float | None = None
    """Mean of ln σ in training; not for DDPM."""
    noise_std: PositiveFloat = 1.4
    """Standard deviation of ln σ in training; not for DDPM."""
    schedule: Literal["linear", "cosine"] = "linear"
    """DDPM: the beta schedule."""
    timesteps: Annotated[int, Field(ge=2)] = 1000
    """DDPM: length of the schedule."""
    beta_first: Annotated[float, Field(gt=0, lt=1)] = 1e-4
    """DDPM: first beta of the linear schedule."""
    beta_last: Annotated[float, Field(gt=0, lt=1)] = 0.02
    """DDPM: last beta of the linear schedule."""
    prediction: Literal["noise", "velocity", "clean"] = "noise"
    """DDPM: what the network predicts."""
    label_dropout: Probability = 0.1
    """Share of labels hidden in training, which is what makes guidance possible."""
    augment: Probability | Literal["auto"] | None = None
    """Chance of each non-leaking augmentation. By default `auto`, which rises with the dropout."""

    def augment_at(self, strength: float) -> float:
        return MOST_AUGMENTATION * strength if self.augment == "auto" else self.augment or 0.0


class SamplingConfig(Section):
    sampler: Literal["dpmpp-2m-sde", "dpmpp-2m", "ddim", "heun", "ddpm"] = "dpmpp-2m-sde"
    """How noise is turned into an image."""
    steps: PositiveInt = 24
    """Denoising steps."""
    sigma_min: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The last noise level, for the wiener and edm processes. Higher is smoother, lower is more detailed."""
    guidance: Annotated[float, Field(ge=0)] = 1.5
    """Classifier-free guidance for a model with classes; 1 turns it off."""
