"""The options that say how a model is trained and watched. An option left at None is derived."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from trainer.config.model import LONGEST_EMA
from trainer.config.section import Mark, Probability, Section, comma_separated

FEWEST_TO_SCORE = 8
Tunable = Literal["autoguidance", "guidance", "sigma_min", "ema_length"]


class OptimizerConfig(Section):
    # Weights that Adam has shaped fine-tune worse under Muon (Liu et al. 2025, section 3.5.1).
    kind: Annotated[Literal["muon", "adamw"], Mark.INHERITED] = "muon"
    """Muon on the hidden matrices and AdamW on the rest, or AdamW on everything."""
    lr: PositiveFloat | None = None
    """Peak learning rate."""
    beta1: Probability = 0.9
    """Momentum."""
    beta2: Probability = 0.99
    """Decay of Adam's second moment."""
    weight_decay: NonNegativeFloat | None = None
    """Decoupled weight decay."""
    clip: NonNegativeFloat = 1.0
    """Largest gradient norm; 0 turns clipping off."""
    warmup: NonNegativeInt | None = None
    """Steps over which the learning rate rises."""
    decay: Annotated[float, Field(ge=0, le=1)] = 0.5
    """Share of the run, at its end, over which the learning rate falls to zero."""
    ema_length: Annotated[float, Field(gt=0, le=LONGEST_EMA)] | None = None
    """Width of the weight average, as a share of the steps so far."""


class OptimizerPlan(OptimizerConfig):
    lr: PositiveFloat
    weight_decay: NonNegativeFloat
    warmup: NonNegativeInt
    ema_length: PositiveFloat


class CheckpointConfig(Section):
    every: NonNegativeInt = 0
    """Save every this many steps; 0 never."""
    minutes: NonNegativeFloat = 5
    """Save when this many minutes have passed since the last save; 0 never."""
    epochs: NonNegativeInt = 0
    """Save every this many epochs; 0 never."""
    keep: Annotated[int, Field(ge=2)] = 3
    """How many of the newest checkpoints stay, besides the best one, the default one and the milestones."""
    milestones: NonNegativeInt = 0
    """Save every this many steps and never prune those; 0 never."""


class LogConfig(Section):
    every: PositiveInt = 50
    """Record the mean loss and the speed every this many steps."""
    trackers: Annotated[tuple[Literal["tensorboard", "mlflow"], ...], BeforeValidator(comma_separated)] = ()
    """Also send the figures and previews to these, with commas between; each needs its own package."""


class PreviewConfig(Section):
    every: NonNegativeInt | None = None
    """Draw a grid every this many steps; 0 only at the end."""
    count: PositiveInt = 16
    """Samples in each grid."""
    final: NonNegativeInt | None = None
    """Samples in the grid at the end; 0 draws none. By default 32, and as few as 8 after a very short run."""
    trajectory: NonNegativeInt = 1000
    """How many of the last denoising steps the picture at the end spans; 0 draws none."""


def _enough_to_score(count: int) -> int:
    if count and count < FEWEST_TO_SCORE:
        raise ValueError(f"expected 0, or at least {FEWEST_TO_SCORE} samples")
    return count


class EvalConfig(Section):
    every: NonNegativeInt | None = None
    """Measure the held-out error and copying every this many steps; 0 only at the end."""
    count: NonNegativeInt | None = None
    """Images in each measurement; 0 turns it off."""
    quality: Annotated[int, AfterValidator(_enough_to_score)] | None = None
    """Samples for KID and recall at every evaluation; 0 never. By default, as often as fits 3% of the time."""
    tune: Annotated[tuple[Tunable, ...], BeforeValidator(comma_separated)] = ()
    """Sampling options to choose by measurement at the end of a long run. The default recipe lists all four."""


class StopConfig(Section):
    file: str | None = None
    """Save and exit when this file appears. A file called STOP in the run folder always does that."""
    minutes: PositiveFloat | None = None
    """Save and exit this many minutes after the command started, leaving the run to be continued."""


class WandbConfig(Section):
    mode: Literal["auto", "offline", "disabled"] = "auto"
    """`auto` follows your W&B settings, and is online if you are logged in and the server answers."""
    project: str | None = None
    """Project; by default that of your W&B settings, or imago."""
    entity: str | None = None
    """Team or user; by default that of your W&B settings, or your own."""
    upload_data: bool = False
    """Also upload the pictures that show your own images: the real grid and the nearest neighbours."""
    artifact: bool = False
    """Upload the finished model's export as an artifact."""
