"""The options that say what a model is, and how to sample from it. An option left at None is derived."""

import json
import pkgutil
from importlib.resources import files
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from trainer.config.section import Counts, Mark, Probability, Section

KINDS = [module.name for module in pkgutil.iter_modules([str(files("trainer") / "models" / "networks")])]
# What `auto` comes to at full strength.
MOST_DROPOUT, MOST_AUGMENTATION = 0.25, 0.5
PRIMED_AUGMENTATION = 0.05
LONGEST_EMA = 0.28  # the even average of a whole run has a width of 0.289
SamplerName = Literal["dpmpp-2m-half", "dpmpp-2m-sde", "dpmpp-2m", "ddim", "heun", "ddpm"]


def _json_object(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


class ModelConfig(Section):
    kind: Annotated[Literal[(*KINDS, "custom")], Mark.BINDING] = "unet"  # type: ignore[valid-type]
    """The network: `unet` is the lean U-Net, `dit` a transformer, and `custom` the one that --model.target names."""
    widths: Annotated[Annotated[Counts, Field(min_length=1)] | None, Mark.BINDING] = None
    """Channels at each level, such as 64,128,256; a single width for a transformer."""
    depth: Annotated[PositiveInt | None, Mark.BINDING] = None
    """Blocks at each level, or in the whole transformer."""
    patch: Annotated[PositiveInt | None, Mark.BINDING] = None
    """Side of the patches that the lean U-Net or the transformer works on."""
    attended: Annotated[NonNegativeInt | None, Mark.BINDING] = None
    """How many of the lean U-Net's lowest levels have attention."""
    dropout: Probability | Literal["auto"] | None = None
    """Dropout rate. By default `auto`, which starts at 0 and rises when the model begins to memorise."""
    checkpointing: Annotated[bool, Mark.EXECUTION] = False
    """Recompute the transformer's activations in the backward pass, to save memory."""
    target: Annotated[str | None, Mark.BINDING] = None
    """Import path of your own network, such as my_package.networks:Tiny."""
    options: Annotated[dict[str, Any], BeforeValidator(_json_object), Mark.BINDING] = Field(default={})
    """Further arguments for your own network or for UNet2DModel, as a JSON object."""
    autoencoder: Annotated[str | None, Mark.BINDING, Mark.LOCATES, Mark.PATH] = None
    """Train on the latents of this diffusers AutoencoderKL: a folder or a Hub id."""

    def sizes(self) -> dict[str, Any]:
        """The options that several networks share, as far as they are set."""
        return self.model_dump(include={"widths", "depth", "patch", "attended", "checkpointing"}, exclude_none=True)

    def dropout_at(self, strength: float) -> float:
        """It rises ahead of the augmentation, which sets the samples back more when it begins."""
        return MOST_DROPOUT * strength**0.5 if self.dropout == "auto" else self.dropout or 0.0


class DiffusionConfig(Section):
    process: Annotated[Literal["wiener", "edm", "ddpm", "flow"], Mark.BINDING] = "wiener"
    """How noise is mixed in and what the network predicts."""
    loss: Literal["l2", "l1"] = "l2"
    """Norm of the training error."""
    noise_mean: Annotated[float | None, Mark.INHERITED] = None
    """Mean of ln σ in training; not for DDPM."""
    noise_std: Annotated[PositiveFloat, Mark.INHERITED] = 1.4
    """Standard deviation of ln σ in training; not for DDPM."""
    schedule: Annotated[Literal["linear", "cosine"], Mark.BINDING] = "linear"
    """DDPM: the beta schedule."""
    timesteps: Annotated[int, Field(ge=2), Mark.BINDING] = 1000
    """DDPM: length of the schedule."""
    beta_first: Annotated[float, Field(gt=0, lt=1), Mark.BINDING] = 1e-4
    """DDPM: first beta of the linear schedule."""
    beta_last: Annotated[float, Field(gt=0, lt=1), Mark.BINDING] = 0.02
    """DDPM: last beta of the linear schedule."""
    prediction: Annotated[Literal["noise", "velocity", "clean"], Mark.BINDING] = "noise"
    """DDPM: what the network predicts."""
    label_dropout: Probability = 0.1
    """Share of labels hidden in training, which is what makes guidance possible."""
    augment: Probability | Literal["auto", "primed"] | None = None
    """Chance of each non-leaking augmentation. `auto` rises from 0 with the dropout, and `primed` from 0.05."""

    @property
    def is_steered(self) -> bool:
        return isinstance(self.augment, str)

    def augment_at(self, strength: float) -> float:
        if not isinstance(self.augment, str):
            return self.augment or 0.0
        return max(MOST_AUGMENTATION * strength, PRIMED_AUGMENTATION if self.augment == "primed" else 0.0)


class SamplingConfig(Section):
    sampler: Annotated[SamplerName, Mark.INHERITED] = "dpmpp-2m-sde"
    """How noise is turned into an image. The default recipe sets `dpmpp-2m-half`."""
    steps: Annotated[PositiveInt, Mark.INHERITED] = 24
    """Denoising steps. The default recipe sets 14."""
    sigma_min: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, Mark.INHERITED] = None
    """The last noise level, for the wiener and edm processes. Higher is smoother, lower is more detailed."""
    guidance: Annotated[float, Field(ge=0)] = 1.5
    """Classifier-free guidance for a model with classes; 1 turns it off."""
    autoguidance: Annotated[float, Field(ge=1), Mark.INHERITED] = 1
    """Push samples away from an earlier stage of the same model; 1 turns it off. The default recipe sets 2.4."""
    ema_length: Annotated[float, Field(ge=0, le=LONGEST_EMA)] | None = None
    """Sample from a weight average of this width, made after training; 0 is none. By default --optimizer.ema-length."""
