"""A denoiser with all that it needs to give images. Previews, commands and the Python API all sample through this."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.config.flags import validate
from trainer.config.model import SamplingConfig
from trainer.config.run import Config
from trainer.data.batches import to_pixels
from trainer.data.pictures import to_pil
from trainer.data.ranges import in_own_units
from trainer.diffusion.condition import Condition, is_empty
from trainer.diffusion.denoiser import Denoiser
from trainer.diffusion.guidance import guided_estimate, guided_levels
from trainer.diffusion.samplers import SAMPLERS, Denoise, levels_visited
from trainer.errors import NonFiniteSamplesError, UserError
from trainer.models.codecs import Codec
from trainer.sampling.averages import Averages
from trainer.sampling.conditions import takes_guidance
from trainer.sampling.edit import Edit
from trainer.sampling.files import Pixels
from trainer.sampling.inputs import Given
from trainer.sampling.noise import sampling_noise
from trainer.sampling.painting import painted
from trainer.sampling.samples import Samples
from trainer.sampling.steering import Prompts, Steering, turn_lengths
from trainer.sampling.walk import FRAMES, stops_of, walked
from trainer.text import composed, listed, near_matches

CLASSES_LISTED = 10
# A CPU is fastest while its activations fit in cache; a GPU wants far more at once.
PIXELS_PER_BATCH = {"cpu": 2**15, "cuda": 2**20}
Labels = str | int | Sequence[str | int] | None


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
    averages: Averages = field(default_factory=Averages, repr=False)

    def __repr__(self) -> str:
        """A notebook shows this after `fit`, where the dataclass's own would list every layer."""
        height, width = self.config.image_size
        return f"<Imago model of {height}x{width} images, from {self.origin or 'a run in training'}>"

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
        *,
        input: Given | None = None,
        mask: Given | None = None,
        strength: float | None = None,
        tile: bool = False,
        **sampling: Any,
    ) -> Samples:
        """Draws images: `count` of them, or one for each row of `noise`, or as many as the longest list, or else one.

        A model with classes draws each in turn, unless `label` names one, or is a list to take in turn.
        `noise` is (count, *model.shape), standard normal, and replaces the starting noise of `seed`.
        `prompt` is a text, or a list to take in turn. `attributes` fixes some columns likewise; the rest are drawn.
        `input` is a file, a folder, a PIL image, an array, or a list of those. A model that learnt to take an image
        is given it. Any other varies it, by a `strength` from 0 to 1, or redraws it only where `mask` is white.
        `tile` makes opposite edges join.
        `sampler`, `steps`, `sigma_min`, `guidance`, `autoguidance` and `ema_length` override the model's own settings.
        The images are 8-bit pictures. Of data that kept its depth, `pixels` gives the values.
        """
        edit, attributes = Edit.of(self.config, input, mask, strength, tile), sampling.get("attributes")
        if count is None:
            longest = max(len(edit.inputs), *turn_lengths(label, sampling.get("prompt"), attributes))
            count = longest if noise is None else len(noise)
        edit.check(self, count)
        model = edit.suited(self, label, attributes)
        samples = Samples(
            to_pil(each.levels) for each in model.drawn(range(count), seed, label, edit, noise=noise, **sampling)
        )
        samples.labels = [self.classes[index] if index >= 0 else None for index in model.labels_of(range(count), label)]
        return samples

    def pixels(
        self,
        indices: Sequence[int] | int,
        seed: int = 0,
        label: Labels = None,
        *,
        input: Given | None = None,
        mask: Given | None = None,
        strength: float | None = None,
        tile: bool = False,
        **sampling: Any,
    ) -> np.ndarray:
        """The first N samples, or those with these indices, (N, H, W, C): bytes, or values in deep data's units."""
        indices = range(indices) if isinstance(indices, int) else indices
        options, edit = self.config.dataset, Edit.of(self.config, input, mask, strength, tile)
        if not (edit and len(indices)):
            return in_own_units(self.levels(indices, seed, label, **sampling), options.range, options.dtype)
        model, found = edit.suited(self, label, sampling.get("attributes")), list[np.ndarray]()
        for _, values in model.drawn(indices, seed, label, edit, **sampling):
            if found and values.shape != found[0].shape:
                raise UserError("these samples differ in size, so they make no array; ask for one index at a time")
            found.append(values)
        return np.stack(found)

    def interpolate(
        self,
        count: int | None = None,
        seed: int = 0,
        label: Labels = None,
        *,
        frames: int = FRAMES,
        prompt: Prompts = None,
        attributes: Mapping[str, object] | None = None,
        input: Given | None = None,
        mask: Given | None = None,
        strength: float | None = None,
        tile: bool = False,
        **sampling: Any,
    ) -> Samples:
        """A smooth loop through the first `count` samples, or 4, with `frames` from each to the next.

        Without a count, a list of labels, prompts or an attribute's values is gone through with one sample's noise.
        The other arguments are those of `sample`. The result's `animate` saves it.
        """
        edit = Edit.of(self.config, input, mask, strength, tile)
        edit.check(self, len(edit.inputs))
        model = edit.suited(self, label, attributes)
        stops = stops_of(model, count, seed, label, prompt, attributes)
        return Samples(to_pil(frame.levels) for frame in walked(model, edit, stops, seed, frames, **sampling))

    def drawn(self, indices: Sequence[int], seed: int, label: Labels, edit: Edit, **sampling: Any) -> Iterator[Pixels]:
        """One by one, since edits may differ in size."""
        if edit:
            return painted(self, edit, indices, seed, label, **sampling)
        batches = self.batches(indices, seed, label, **sampling)
        return (Pixels.of(levels, self.config.dataset) for batch in batches for levels in batch)

    def levels(self, indices: Sequence[int], seed: int = 0, label: Labels = None, **sampling: Any) -> np.ndarray:
        """Unedited samples from 0 to 255, as `ImageSet.pixels` has real images."""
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
        denoise = self.guided(condition, settings)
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

    def at_length(self, settings: SamplingConfig) -> "Pipeline":
        """With the weight average that they ask for, which may have to be mixed first."""
        denoiser = self.averages.denoiser_at(self.denoiser, settings.ema_length, self.config.optimizer.decay)
        return replace(self, denoiser=denoiser)

    def guided(self, condition: Condition, settings: SamplingConfig) -> Denoise:
        """The estimate that a sampler follows. An empty condition spares the second pass of guidance."""
        is_guided = takes_guidance(self.config, len(self.classes)) and not is_empty(condition)
        guidance = settings.guidance if is_guided else 1
        denoiser = self.at_length(settings).denoiser
        lowest, highest = guided_levels(self.denoiser.process, self.device)

        def denoise(x: Tensor, sigma: float) -> Tensor:
            guide = self.guide if lowest <= sigma <= highest else None
            estimate = guided_estimate(denoiser, x, sigma, condition, guidance, guide, settings.autoguidance)
            return self.codec.limit(estimate.nan_to_num(torch.nan, torch.nan, torch.nan))  # a clamp would hide ±inf

        return denoise

    @torch.no_grad()
    def decoded(self, state: Tensor) -> np.ndarray:
        return self.as_levels(self.codec.decode(state))

    def as_levels(self, images: Tensor) -> np.ndarray:
        if not images.isfinite().all():
            raise NonFiniteSamplesError("the model gives non-finite samples; its training has probably diverged")
        return to_pixels(images, keeps_depth=bool(self.config.dataset.range))

    def trajectory(
        self,
        indices: Sequence[int],
        seed: int,
        frames: int,
        last: int | None = None,
        label: Labels = None,
        prompt: Prompts = None,
        attributes: Mapping[str, object] | None = None,
        **sampling: Any,
    ) -> np.ndarray:
        """(frames, N, H, W, C): evenly spaced moments of the last so many denoising steps, or of all."""
        steps = len(self.sigmas(self.settings(sampling))) - 1
        span = min(last or steps, steps)
        chosen = steps - span + np.linspace(span, 0, min(frames, span + 1)).round()
        states = self.states(indices, seed, label, prompt=prompt, attributes=attributes, **sampling)
        return np.stack([self.decoded(state) for step, state in enumerate(states) if step in chosen])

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
