"""Sampling on a canvas: from an input, in its holes, at another size than the model's, or around the edges."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.config.model import SamplingConfig
from trainer.diffusion.condition import Condition, Parts, joined, parts_of
from trainer.diffusion.redrawing import levels_from, natural_variances, resampled, starting_sigma
from trainer.diffusion.samplers import SAMPLERS, Denoise, FreshNoise
from trainer.diffusion.wiener import Wiener
from trainer.diffusion.windows import Windows
from trainer.errors import UserError
from trainer.sampling.canvas import Canvas, grid_of
from trainer.sampling.conditions import sampling_image
from trainer.sampling.edit import Edit
from trainer.sampling.files import Pixels
from trainer.sampling.noise import sampling_noise
from trainer.sampling.steering import Prompts

if TYPE_CHECKING:
    from trainer.sampling.pipeline import Labels, Pipeline

logger = logging.getLogger(__name__)
PIXEL_VARIANCE, LATENT_VARIANCE = 0.25, 1.0
SLOW_SAMPLE_BATCHES = 8  # a sample of more windows than these hold is announced


def windows_for(model: "Pipeline", canvas: Canvas | None, tile: bool, batch: int) -> Windows:
    stride, size = model.codec.stride, model.shape[1:]
    factor = model.config.condition.upscale or 1
    height, width = (side * factor // stride for side in canvas.pixels.shape[2:]) if canvas else size
    return Windows.covering((height, width), size, grid_of(model) // stride, tile, batch)


def samples_at_once(windows: Windows) -> int:
    return max(1, windows.batch // len(windows.corners))


class Painting:
    """A batch of samples of one size. Without inputs it has no canvases."""

    def __init__(
        self, model: "Pipeline", edit: Edit, canvases: Sequence[Canvas], windows: Windows, settings: SamplingConfig
    ) -> None:
        self.model, self.edit, self.canvases, self.settings = model, edit, canvases, settings
        self.windows = self.active = windows
        self.shape = model.shape[0], *windows.canvas
        self.image: Tensor | None = None
        self.known: Tensor | None = None
        self.holes: Tensor | None = None
        if not canvases:
            return
        pixels, masks = torch.cat([canvas.pixels for canvas in canvases]).to(model.device), None
        if edit.masks:
            masks = torch.cat([canvas.mask for canvas in canvases if canvas.mask is not None]).to(model.device)
            self.holes = F.max_pool2d(masks, model.codec.stride) > 0
            self.active = windows.touching(self.holes)
        if model.config.condition.takes_image:
            self.image = windows.blended(partial(sampling_image, model.config, model.codec), pixels, masks)
        if edit.masks or edit.strength < 1:
            self.known = windows.blended(model.codec.encode, pixels)

    def guided(self, condition: Condition) -> Denoise:
        vector, image, tokens = parts_of(condition)
        model = self.model.at_length(self.settings)  # mixed once, and not again for each batch of windows
        settings = self.settings.model_copy(update={"ema_length": None})

        def in_windows(sigma: float, x: Tensor, image: Tensor | None) -> Tensor:
            rows = torch.arange(len(x), device=x.device) % len(vector)
            told = joined(vector[rows], image, None if tokens is None else tokens[rows])
            return model.guided(told, settings)(x, sigma)

        return lambda x, sigma: self.active.blended(partial(in_windows, sigma), x, image)

    def start(self, noise: Tensor) -> tuple[Tensor, list[float]]:
        """The first x, and the noise levels from there down."""
        denoiser, sigmas = self.model.denoiser, self.model.sigmas(self.settings)
        if self.known is not None and self.edit.strength < 1:
            variance = LATENT_VARIANCE if self.model.config.model.autoencoder else PIXEL_VARIANCE
            natural = natural_variances(*self.windows.size, variance)
            variances = denoiser.process.variances if isinstance(denoiser.process, Wiener) else natural
            sigma = starting_sigma(self.edit.strength, variances, sigmas[0])
            return self.known + sigma * noise, levels_from(sigma, sigmas)

        def pure_noise(noise: Tensor, image: Tensor | None) -> Tensor:
            return denoiser.pure_noise(noise, sigmas[0], Parts(noise.new_empty(0), image))

        return self.windows.blended(pure_noise, noise, self.image), sigmas

    def drawn(self, denoise: Denoise, fresh_noise: FreshNoise) -> list[Pixels]:
        if not (self.edit.strength and self.active.corners):
            return [canvas.original for canvas in self.canvases]

        def keeping_the_rest(x: Tensor, sigma: float) -> Tensor:
            estimate = denoise(x, sigma)
            return estimate if self.holes is None or self.known is None else estimate.where(self.holes, self.known)

        sampler, config = SAMPLERS[self.settings.sampler], self.model.config
        if self.holes is not None and not config.condition.inpaint:
            sampler = partial(resampled, sampler)
        x = deque(sampler(keeping_the_rest, *self.start(fresh_noise()), fresh_noise), maxlen=1).pop()
        samples = self.model.as_levels(self.windows.blended(self.model.codec.decode, x))
        if not self.canvases:
            return [Pixels.of(sample, config.dataset) for sample in samples]
        return [canvas.finished(sample, config.dataset) for canvas, sample in zip(self.canvases, samples, strict=True)]


@torch.no_grad()
def painted(
    model: "Pipeline",
    edit: Edit,
    indices: Sequence[int],
    seed: int,
    label: "Labels" = None,
    batch: int | None = None,
    noise: Tensor | None = None,
    prompt: Prompts = None,
    attributes: Mapping[str, object] | None = None,
    **sampling: Any,
) -> Iterator[Pixels]:
    """Neighbours of one size share a batch."""
    settings, batch = model.settings(sampling), batch or model.batch_size
    work = ((row, edit.canvas(model, index) if edit.inputs else None) for row, index in enumerate(indices))
    for windows, alike in groupby(work, lambda each: windows_for(model, each[1], edit.tile, batch)):
        while part := [*islice(alike, samples_at_once(windows))]:
            painting = Painting(model, edit, [canvas for _, canvas in part if canvas], windows, settings)
            rows, own = [row for row, _ in part], [indices[row] for row, _ in part]
            if (count := len(painting.active.corners)) > SLOW_SAMPLE_BATCHES * model.batch_size:
                logger.info("Sample %d takes about as long as %s of the model's own size.", own[0], f"{count:,}")
            noises = sampling_noise(seed, own, painting.shape, model.device)
            if noise is not None:
                if tuple(noise.shape) != (shape := (len(indices), *painting.shape)):
                    raise UserError(f"`noise` must have the shape {shape}, not {tuple(noise.shape)}")
                noises = chain([torch.as_tensor(noise)[rows].to(model.device, torch.float32)], noises)
            condition = model.steering.condition(model, own, seed, label, prompt, attributes, painting.image)
            yield from painting.drawn(painting.guided(condition), partial(next, noises))
