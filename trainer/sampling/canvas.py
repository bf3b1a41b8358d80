"""From an input to the pixels that a model works on, and from its sample back to what the user expects."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from trainer.config.dataset import DatasetConfig
from trainer.data.bands import resized
from trainer.data.batches import to_pixels, to_signed
from trainer.data.framing import Framing
from trainer.diffusion.redrawing import smoothed_over
from trainer.errors import UserError
from trainer.sampling.files import Pixels
from trainer.sampling.inputs import Input
from trainer.sampling.reading import input_options, read_image, read_mask

if TYPE_CHECKING:
    from trainer.sampling.pipeline import Pipeline


def grid_of(model: "Pipeline") -> int:
    """The step, in a sample's pixels, that keeps a window aligned with latents and with an upscaler's input."""
    return math.lcm(model.codec.stride, model.config.condition.upscale or 1)


def squashed(levels: np.ndarray, size: tuple[int, ...], options: DatasetConfig) -> np.ndarray:
    if levels.shape[:2] == size:
        return levels
    framing = Framing(size[0], size[1], fit="squash", resample=options.resample)
    planes = np.dstack([resized(plane.astype(np.float32), framing) for plane in np.moveaxis(levels, 2, 0)])
    return planes.round().astype(np.uint8) if levels.dtype == np.uint8 else planes


def read_input(model: "Pipeline", source: Input, mask: Input | None) -> tuple[Pixels, np.ndarray | None]:
    """The input and its holes. It keeps its size for a mask, an upscaler or patches, and is otherwise framed."""
    config = model.config
    is_whole = mask or config.condition.upscale or config.dataset.fit == "patches"
    original = read_image(source, input_options(config), None if is_whole else config.image_size)
    holes = read_mask(mask) if mask else None
    if mask and holes is not None and holes.shape != original.levels.shape[:2]:
        (height, width), wanted = holes.shape, "{}x{}".format(*original.levels.shape)
        raise UserError(f"{mask.title} is {height}x{width}, but {source.title} is {wanted}; give them one size")
    return original, holes


def extents(model: "Pipeline", source: Input, size: tuple[int, ...], tile: bool) -> tuple[list[int], list[int]]:
    """The size at which the model sees an input of this size, and that with its margins. In the input's pixels.

    Nothing is cropped: what is longer than the training images is covered by several windows.
    """
    config, factor = model.config, model.config.condition.upscale or 1
    grid, fit, inner = grid_of(model) // factor, config.dataset.fit, [*size[:2]]
    if is_resized := factor == 1 and fit != "patches":
        scales = Framing(*config.image_size, fit=fit).scales(size[1], size[0])[::-1]
        inner = [grid * max(1, round(side * scale / grid)) for side, scale in zip(inner, scales, strict=True)]
    least = [0 if tile and not is_resized else side // factor for side in config.image_size]
    outer = [max(fewest, -(-side // grid) * grid) for side, fewest in zip(inner, least, strict=True)]
    if tile and inner != outer:
        needed = "the shape of the model's images" if is_resized else f"sides that are multiples of {grid}"
        raise UserError(f"for --tile, {source.title} needs {needed}")
    return inner, outer


def with_margins(levels: np.ndarray, margins: list[tuple[int, int]], model: "Pipeline") -> np.ndarray:
    """Mirrored, or the background for a model that was trained with that."""
    options, padding = input_options(model.config), [*margins, (0, 0)]
    if options.fit != "pad" or model.config.condition.upscale:
        return np.pad(levels, padding, "symmetric")
    if options.range:
        return np.pad(levels, padding)
    background = Framing(1, 1, levels.shape[2], background=options.background).finish(Image.new("RGBA", (1, 1)))
    return np.where(np.pad(np.ones(levels.shape, bool), padding), np.pad(levels, padding), background)


@dataclass(frozen=True)
class Canvas:
    original: Pixels
    holes: np.ndarray | None
    """(H, W), at the size of the original."""
    pixels: Tensor
    """(1, C, h, w) in [-1, 1], at the model's scale and with any margins."""
    mask: Tensor | None
    box: tuple[slice, ...]
    """The part of a sample that is no margin."""

    @classmethod
    def of(cls, model: "Pipeline", source: Input, mask: Input | None, strength: float, tile: bool) -> "Canvas":
        original, holes = read_input(model, source, mask)
        inner, outer = extents(model, source, original.levels.shape, tile)
        margins = [((whole - side) // 2, (whole - side + 1) // 2) for side, whole in zip(inner, outer, strict=True)]
        levels, small, factor = original.levels, None, model.config.condition.upscale or 1
        if holes is not None:
            marked = torch.tensor(holes[None, None], dtype=torch.float32)
            if strength == 1:  # a filter or an encoder would carry what is to go into the pixels around it
                smooth = smoothed_over(to_signed(torch.tensor(levels[None])), 1 - marked)
                levels = to_pixels(smooth, keeps_depth=levels.dtype != np.uint8)[0]
            mode = "constant" if model.config.dataset.fit == "pad" else "symmetric"
            touched = F.adaptive_max_pool2d(marked, (inner[0], inner[1]))[0, 0].numpy()
            small = torch.tensor(np.pad(touched, margins, mode)[None, None])  # type: ignore[call-overload]
        levels = with_margins(squashed(levels, tuple(inner), model.config.dataset), margins, model)
        box = [slice(factor * first, factor * (first + side)) for (first, _), side in zip(margins, inner, strict=True)]
        return cls(original, holes, to_signed(torch.tensor(levels[None])), small, tuple(box))

    def finished(self, sample: np.ndarray, options: DatasetConfig) -> Pixels:
        """Outside the holes it is the original, which no resizing and no autoencoder has touched."""
        if self.holes is None:
            return Pixels.of(sample[self.box], options)
        levels = squashed(sample[self.box], self.holes.shape, options)
        ours, theirs = (to_signed(torch.tensor(each[None])) for each in (levels, self.original.levels))
        # What those changed around the holes is made up for inside them too, or their edges would show.
        mended = ours + smoothed_over(theirs - ours, torch.tensor(~self.holes[None, None]).float())
        drawn = Pixels.of(to_pixels(mended, keeps_depth=bool(options.range))[0], options)
        return Pixels(*(np.where(self.holes[..., None], *pair) for pair in zip(drawn, self.original, strict=True)))
