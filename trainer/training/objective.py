"""What a denoiser is trained to do."""

from typing import Literal, NamedTuple

from torch import Tensor, nn

from trainer.diffusion.condition import Condition
from trainer.diffusion.denoiser import Denoiser, per_image


class Batch(NamedTuple):
    """One rank's examples for one pass. Every tensor is on the device, and follows from the seed and the step."""

    clean: Tensor
    """(B, C, H, W): pixels in [-1, 1] or latents, mirrored and augmented."""
    noise: Tensor
    """Standard normal, in the same shape."""
    quantile: Tensor
    """(B,), uniform in (0, 1): which noise level each example gets."""
    condition: Condition
    """(B, K): the class, the attributes and the augmentation. With an image or text, (vector, image, tokens)."""
    columns: dict[str, Tensor]
    """The examples as they are stored: `image`, `index`, and `label`, which is -1 where there is none."""
    step: int = 0
    """How many steps have been taken before this one."""


class Objective(nn.Module):
    """From a denoiser and a batch to named losses. Its own parameters are trained and saved, but not exported."""

    def attach(self, denoiser: Denoiser) -> None:
        """Is called once, before the optimizer is made: the place to build a head, or to hook into the network."""

    def forward(self, denoiser: Denoiser, batch: Batch) -> dict[str, Tensor]:
        """Each value is a mean over the batch, and is logged. `loss` is minimised; without one, their sum is."""
        raise NotImplementedError


class Denoising(Objective):
    """The error of the network's own output, whatever the process has it predict."""

    def __init__(self, norm: Literal["l2", "l1"] = "l2") -> None:
        super().__init__()
        self.norm = norm

    def forward(self, denoiser: Denoiser, batch: Batch) -> dict[str, Tensor]:
        sigma = denoiser.process.training_sigma(batch.quantile)  # (B,)
        estimate = denoiser(batch.clean + per_image(sigma) * batch.noise, sigma, batch.condition)
        error = denoiser.process.error(estimate, batch.clean, sigma)
        return {"loss": (error.abs() if self.norm == "l1" else error.square()).mean()}
