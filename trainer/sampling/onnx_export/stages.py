"""The stages of sampling as functions of tensors alone, which can be traced."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.config.run import Config
from trainer.data.augmentation import AUGMENTATIONS
from trainer.data.batches import levels_of, to_signed
from trainer.data.ranges import Range, bounds
from trainer.diffusion.condition import Condition, joined, parts_of
from trainer.diffusion.guidance import guided_estimate
from trainer.diffusion.redrawing import smoothed_over
from trainer.sampling.conditions import condition_of, sampling_image, takes_guidance
from trainer.sampling.pipeline import Pipeline
from trainer.sampling.reading import input_options


def input_shape(config: Config) -> tuple[int, int, int]:
    """(H, W, C) of the image that the model is given."""
    height, width = (side // (config.condition.upscale or 1) for side in config.image_size)
    return height, width, input_options(config).channels or 3


def output_type(config: Config) -> str:
    return config.dataset.as_trained().dtype or "float32"


def level_scale(pairs: Range | None, channels: int) -> tuple[Tensor, Tensor]:
    """For each channel, the value of level 0 and the width of a level."""
    low, high = bounds(pairs or (0, 255), channels)
    return torch.tensor(low.tolist()).float(), torch.tensor(((high - low) / 255).tolist())


@dataclass
class Stages:
    """`start` and `finish` take one sample, without a batch axis, since an autoencoder needs much memory for each."""

    model: Pipeline
    first_sigma: float

    def signed(self, image: Tensor) -> Tensor:
        """An input in its own units as a batch of one in [-1, 1]. A missing value is the lowest."""
        low, width = level_scale(input_options(self.model.config).range, image.shape[-1])
        return to_signed(torch.where(image.isnan(), 0, (image - low) / width).clamp(0, 255)[None])

    def text(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Zeros where the mask is, so a mask of only zeros is no prompt."""
        assert self.model.steering.encoder
        tokens = self.model.steering.encoder.padded_features(input_ids, attention_mask).float()
        return torch.where(attention_mask[..., None] > 0, tokens, 0)

    def start(
        self, noise: Tensor, image: Tensor | None = None, mask: Tensor | None = None, **columns: Tensor
    ) -> list[Tensor]:
        """The first x, the condition's vector if it has entries, and its image if it has one."""
        model, given = self.model, None
        if image is not None:
            pixels, masks = self.signed(image), None if mask is None else mask[None, None].float()
            if masks is not None and model.config.model.autoencoder:  # which would spread what is in the holes
                pixels = to_signed(levels_of(smoothed_over(pixels, 1 - masks)).round())
            given = sampling_image(model.config, model.codec, pixels, masks)
        unused = {"label": torch.tensor([-1]), "tokens": torch.zeros(1)}
        columns = unused | {name: column[None] for name, column in columns.items()}
        condition = condition_of(model.config, model.classes, columns, given, torch.zeros(1, AUGMENTATIONS))
        x = model.denoiser.pure_noise(noise[:1], self.first_sigma, condition)
        return [each[0] for each in (x, parts_of(condition).vector, given) if each is not None and each.numel()]

    def guide(self, x: Tensor, sigma: Tensor, **parts: Tensor) -> Tensor:
        assert self.model.guide
        return self.model.guide(x, sigma.expand(x.shape[0]), condition_for(x, **parts))

    def step(
        self,
        x: Tensor,
        earlier: Tensor,
        sigma: Tensor,
        weights: Tensor,
        draw: Tensor,
        is_guided: Tensor,
        noise: Tensor,
        worse: Tensor | None = None,
        **parts: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """A row of the recurrence: the next x, and the estimate. `worse` is the guide's estimate, where `is_guided`."""
        model, estimates = self.model, []
        config, settings = model.config, model.config.sampling

        def denoiser(noisy: Tensor, _: Tensor, condition: Condition) -> Tensor:
            estimates.append(model.denoiser(noisy, sigma.expand(noisy.shape[0]), condition))
            return estimates[0]

        def guide(*_: object) -> Tensor:
            assert worse is not None
            return torch.where(is_guided, worse, estimates[0][: x.shape[0]])

        scale = settings.guidance if takes_guidance(config, len(model.classes)) else 1
        condition = condition_for(x, **parts)
        estimate = model.codec.limit(guided_estimate(denoiser, x, 0, condition, scale, guide, settings.autoguidance))
        fresh = noise.index_select(1, draw[None])[:, 0]
        return weights[0] * x + weights[1] * estimate + weights[2] * earlier + weights[3] * fresh, estimate

    def finish(self, x: Tensor, image: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """(H, W, C) in the data's units, rounded if its type is whole. Outside a mask it is the given image."""
        config, levels = self.model.config, levels_of(self.model.codec.decode(x[None]))
        if image is not None and mask is not None and config.model.autoencoder:  # as in `Canvas.finished`
            ours = to_signed(levels.round())
            levels = levels_of(ours + smoothed_over(self.signed(image) - ours, 1 - mask[None, None].float()))
        low, width = level_scale(config.dataset.range, config.channels)
        values = low + levels[0] * width
        if image is not None and mask is not None:
            values = torch.where(mask[..., None], values, image)
        if (dtype := getattr(torch, output_type(config))).is_floating_point:
            return values
        # In float32, the highest int32 would round up and overflow.
        return values.round().double().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def condition_for(
    x: Tensor, vector: Tensor | None = None, given: Tensor | None = None, tokens: Tensor | None = None
) -> Condition:
    return joined(x.new_zeros(x.shape[0], 0) if vector is None else vector, given, tokens)
