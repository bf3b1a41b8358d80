"""A denoiser with all that it needs to give images. Previews, commands and the Python API all sample through this."""

import io
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from trainer.config.flags import validate
from trainer.config.model import SamplingConfig
from trainer.config.run import Config
from trainer.data.batches import to_pixels
from trainer.data.pictures import grid, to_pil
from trainer.data.ranges import in_own_units
from trainer.data.sheets import class_sheet
from trainer.diffusion.condition import Condition
from trainer.diffusion.denoiser import Denoiser
from trainer.diffusion.guidance import guided_estimate, guided_levels
from trainer.diffusion.samplers import SAMPLERS, Denoise, levels_visited
from trainer.errors import NonFiniteSamplesError, UserError
from trainer.models.codecs import Codec
from trainer.sampling.noise import sampling_noise
from trainer.sampling.steering import Prompts, Steering
from trainer.text import composed, listed, near_matches

CLASSES_LISTED = 10
# A CPU is fastest while its activations fit in cache; a GPU wants far more at once.
PIXELS_PER_BATCH = {"cpu": 2**15, "cuda": 2**20}
Labels = str | int | Sequence[str | int] | None


class Samples(list[Image]):
    """A list of images that shows itself in a notebook, as a grid."""

    labels: Sequence[str | None] = ()
    """The class that each was drawn as."""

    def grid(self, columns: int = 8) -> Image:
        """At their own size, with nothing added."""
        return grid(self.array(), columns)

    def sheet(self, columns: int = 8) -> Image:
        """Enlarged enough to see, with the names of their classes."""
        names = list(dict.fromkeys(filter(None, self.labels))) if len(self.labels) == len(self) else []
        return class_sheet(
            self.array(), columns, [names.index(name) if name in names else -1 for name in self.labels], names
        )

    def array(self) -> np.ndarray:
        return np.stack([np.atleast_3d(np.asarray(image)) for image in self])

    def _repr_png_(self) -> bytes | None:
        if not self:
            return None
        self.sheet().save(file := io.BytesIO(), "png")
        return file.getvalue()


def sampling_batch(device_type: str, shape: tuple[int, int, int]) -> int:
    return max(1, PIXELS_PER_BATCH.get(device_type, 2**17) // (shape[1] * shape[2]))


def listed_labels(label: Labels) -> list[str]:
    """A class that is a number has its digits for a name."""
    return [str(each) for each in np.atleast_1d(np.asarray(label)).tolist()]


def class_indices(names: Sequence[str], classes: Sequence[str], owner: str = "the model") -> list[int]:
    """The Unicode forms of one name are equal."""
    places = {composed(name): index for index, name in enumerate(classes)}
    for name in names:
        if composed(name) not in places:
            if near := near_matches(name, classes):
                hint = f"did you mean {' or '.join(map(repr, near))}?"
            else:
                hint = (
                    f"its classes are {listed([*map(repr, classes)], CLASSES_LISTED)}"
                    if classes
                    else "it has no classes"
                )
            raise UserError(f"{owner} has no class {name!r}; {hint}")
    return [places[composed(name)] for name in names]


@dataclass
class Pipeline:
    denoiser: Denoiser
    codec: Codec
    config: Config
    classes: tuple[str, ...]
    guide: Denoiser | None = None
    """An earlier stage of the denoiser, for autoguidance."""
    label_cycle: Sequence[int] = ()
    """The labels that samples take in turn when none is asked for; by default each class once."""
    origin: str | None = None
    """The checkpoint or export that it was loaded from."""
    steering: Steering = field(default_factory=Steering)

    @property
    def device(self) -> torch.device:
        return next(self.denoiser.parameters()).device

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of what is diffused: pixels or latents."""
        return self.codec.shape(self.config.channels, self.config.image_size)

    @property
    def batch_size(self) -> int:
        return sampling_batch(self.device.type, self.shape)

    def sample(
        self,
        count: int | None = None,
        seed: int = 0,
        label: Labels = None,
        noise: Tensor | None = None,
        **sampling: Any,
    ) -> Samples:
        """Draws images: `count` of them, or one for each label of a list, or for each row of `noise`, or else one.

        A model with classes draws each in turn, unless `label` names one, or is a list to take in turn.
        `noise` is (count, *model.shape), standard normal, and replaces the starting noise of `seed`.
        `prompt` is a text, or a list to take in turn. `attributes` fixes some columns, and the rest are drawn.
        `sampler`, `steps`, `sigma_min`, `guidance` and `autoguidance` override the model's own settings.
        The images are 8-bit pictures. Of data that kept its depth, `pixels` gives the values.
        """
        if count is None:
            count = (
                len(noise)
                if noise is not None
                else max(len(listed_labels(each)) for each in (label, sampling.get("prompt")))
            )
        samples = Samples(map(to_pil, self.levels(range(count), seed, label, noise=noise, **sampling)))
        samples.labels = [self.classes[index] if index >= 0 else None for index in self.labels_of(range(count), label)]
        return samples

    def pixels(self, indices: Sequence[int], seed: int = 0, label: Labels = None, **sampling: Any) -> np.ndarray:
        """The samples with these indices, (N, H, W, C): bytes, or values in the units of data that kept its depth."""
        options = self.config.dataset
        return in_own_units(self.levels(indices, seed, label, **sampling), options.range, options.dtype)

    def levels(self, indices: Sequence[int], seed: int = 0, label: Labels = None, **sampling: Any) -> np.ndarray:
        """The same from 0 to 255, as `ImageSet.pixels` has real images."""
        dtype = np.float32 if self.config.dataset.range else np.uint8
        none = np.empty((0, *self.config.image_size, self.config.channels), dtype)
        return np.concatenate([none, *self.batches(indices, seed, label, **sampling)])

    def batches(
        self,
        indices: Sequence[int],
        seed: int,
        label: Labels = None,
        batch: int | None = None,
        noise: Tensor | None = None,
        **sampling: Any,
    ) -> Iterator[np.ndarray]:
        if noise is not None and tuple(noise.shape) != (shape := (len(indices), *self.shape)):
            raise UserError(f"`noise` must have the shape {shape}, not {tuple(noise.shape)}")
        batch = batch or self.batch_size
        for part in (slice(start, start + batch) for start in range(0, len(indices), batch)):
            states = self.states(indices[part], seed, label, None if noise is None else noise[part], **sampling)
            yield self.decoded(deque(states, maxlen=1).pop())

    @torch.no_grad()
    def states(
        self,
        indices: Sequence[int],
        seed: int,
        label: Labels = None,
        noise: Tensor | None = None,
        prompt: Prompts = None,
        attributes: Mapping[str, object] | None = None,
        **sampling: Any,
    ) -> Iterator[Tensor]:
        """One batch at the start and after every denoising step, scaled to about the range of clean data."""
        settings = self.settings(sampling)
        fresh_noise = partial(next, sampling_noise(seed, indices, self.shape, self.device))
        condition = self.steering.condition(self, indices, seed, label, prompt, attributes)
        denoise = self.guided(condition, settings, self.steering.tells_anything(self, prompt))
        sigmas = self.sigmas(settings)
        start = fresh_noise() if noise is None else torch.as_tensor(noise).to(self.device, torch.float32)
        x = self.denoiser.pure_noise(start, sigmas[0], condition)
        for state, sigma in zip(
            chain([x], SAMPLERS[settings.sampler](denoise, x, sigmas, fresh_noise)), sigmas, strict=True
        ):
            yield state / (1 + sigma**2) ** 0.5

    def sigmas(self, settings: SamplingConfig) -> list[float]:
        """The falling noise levels that the sampler visits, then 0."""
        sigmas = self.denoiser.process.sampling_sigmas(settings.steps, settings.sigma_min)
        return levels_visited(settings.sampler, sigmas)

    def guided(self, condition: Condition, settings: SamplingConfig, is_told: bool) -> Denoise:
        """The estimate that a sampler follows. Classifier-free guidance needs a condition that `is_told` something."""
        guidance = settings.guidance if is_told and self.config.diffusion.label_dropout else 1
        lowest, highest = guided_levels(self.denoiser.process, self.device)

        def denoise(x: Tensor, sigma: float) -> Tensor:
            guide = self.guide if lowest <= sigma <= highest else None
            estimate = guided_estimate(self.denoiser, x, sigma, condition, guidance, guide, settings.autoguidance)
            return self.codec.limit(estimate.nan_to_num(torch.nan, torch.nan, torch.nan))  # a clamp would hide ±inf

        return denoise

    @torch.no_grad()
    def decoded(self, state: Tensor) -> np.ndarray:
        images = self.codec.decode(state)
        if not images.isfinite().all():
            raise NonFiniteSamplesError("the model gives non-finite samples; its training has probably diverged")
        return to_pixels(images, keeps_depth=bool(self.config.dataset.range))

    def trajectory(
        self, indices: Sequence[int], seed: int, frames: int, last: int | None = None, **options: Any
    ) -> np.ndarray:
        """(frames, N, H, W, C): evenly spaced moments of the last so many denoising steps, or of all."""
        states = deque((state.cpu() for state in self.states(indices, seed, **options)), last and last + 1)
        chosen = np.linspace(len(states) - 1, 0, min(frames, len(states))).round().astype(int)[::-1]
        return np.stack([self.decoded(states[moment].to(self.device)) for moment in chosen])

    def settings(self, overrides: dict[str, Any]) -> SamplingConfig:
        settings = validate(SamplingConfig, self.config.sampling.model_dump() | overrides)
        if settings.autoguidance != 1 and self.guide is None:
            raise UserError("this model was trained without a guide, so its autoguidance can only be 1")
        return settings

    def label_indices(self, label: Labels) -> Sequence[int]:
        """The classes that samples take in turn."""
        if label is None or not (names := listed_labels(label)):
            return self.label_cycle or range(len(self.classes)) or [-1]
        return class_indices(names, self.classes)

    def labels_of(self, indices: Sequence[int], label: Labels = None) -> list[int]:
        """The class of each of these samples, or -1."""
        cycle = self.label_indices(label)
        return [cycle[index % len(cycle)] for index in indices]
