"""Arrays, tensors and PIL images: their layout, and whether their values are those of a picture."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from trainer.data.colour import DEEP_MODES
from trainer.data.framing import PICTURE_CHANNELS
from trainer.data.headers import FEW_CHANNELS, channel_axis
from trainer.data.orientation import upright_values
from trainer.data.pictures import to_pil
from trainer.errors import UserError
from trainer.text import cause

FAINT = 1 / 4  # of a picture's levels; values that span less would lose most of their depth
OVERSHOOT = 0.01  # rounding and resizing leave floats a little outside their range


def is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim >= 2)


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def checked(image: Any, place: str) -> Image.Image | np.ndarray:
    """A loaded 8-bit PIL image, or an array (H, W, C) whose values are yet to be scaled."""
    if not is_image(image):
        found = (
            f"has the shape {tuple(image.shape)}" if hasattr(image, "shape") else f"is of type {type(image).__name__}"
        )
        raise UserError(f"{place} {found}. Give a PIL image, an array (H, W[, C]) or a tensor (C, H, W)")
    if isinstance(image, Image.Image):
        try:
            image.load()
        except Exception as error:  # damaged and closed files raise errors of every type
            raise UserError(f"{place} cannot be read: {cause(error)}. Repair or remove it") from None
        if all(image.size):
            return upright_values(image) if image.mode in DEEP_MODES else image
    array, is_tensor = as_array(image), isinstance(image, torch.Tensor)
    if array.dtype.kind not in "buif":
        raise UserError(f"{place} holds {array.dtype} values. Convert them to uint8, or to floats from 0 to 1")
    pixels = array[..., None] if array.ndim == 2 else np.moveaxis(array, 0, -1) if is_tensor else array
    advice = f"Give it the shape {'(C, H, W)' if is_tensor else '(H, W[, C])'}"
    if pixels.ndim == 3 and pixels.size:
        channels, likely = pixels.shape[2], array.shape[channel_axis(array.shape, None)] if array.ndim == 3 else 1
        if channels in PICTURE_CHANNELS or likely >= channels or likely > FEW_CHANNELS:
            return pixels
        advice = "An array has its channels last: use np.moveaxis(images, -3, -1)"
        if is_tensor:
            advice = "A tensor has its channels first: use images.movedim(-1, -3)"
    raise UserError(f"{place} has the shape {array.shape}. {advice}")


def channels_of(image: Any) -> int:
    if isinstance(image, Image.Image):
        return len(image.getbands())
    return image.shape[0 if isinstance(image, torch.Tensor) else -1] if image.ndim == 3 else 1


def require_several(images: np.ndarray | torch.Tensor) -> None:
    """One image with channels has the shape of a stack of grey ones."""
    is_tensor = isinstance(images, torch.Tensor)
    if images.ndim != 3:
        return
    first, middle, last = images.shape
    has_bands = not is_tensor and first == middle and last < min(middle, FEW_CHANNELS)
    if middle > 4 and (has_bands or (first if is_tensor else last) in PICTURE_CHANNELS):
        raise UserError(
            f"the data has the shape {tuple(images.shape)}, like a single image. If it is one, pass images[None]; "
            f"if these are grey images, pass images[{':' if is_tensor else '...'}, None]"
        )


@dataclass
class Extremes:
    """The extremes of a whole data set, since one bright image from [-1, 1] could pass for one from [0, 1]."""

    is_float: bool
    low: float = np.inf
    high: float = -np.inf

    def include(self, array: np.ndarray) -> None:
        # Unlike min and max, these keep a NaN.
        self.low, self.high = np.minimum(self.low, float(array.min())), np.maximum(self.high, float(array.max()))

    @property
    def black(self) -> int:
        return -1 if self.low < -OVERSHOOT else 0

    @property
    def suits_a_picture(self) -> bool:
        """NaN does, so that it is refused as the fault that it most often is."""
        if not np.isfinite([self.low, self.high]).all():
            return True
        low, high = (-1 - OVERSHOOT, 1 + OVERSHOOT) if self.is_float else (0, 255)
        return low <= self.low and self.high <= high and not 0 < self.high - self.low < FAINT * high

    def notes(self) -> list[str]:
        """How the values are read. Raises if they cannot be."""
        found = f"The values run from {self.low:g} to {self.high:g}"
        if not np.isfinite([self.low, self.high]).all():
            raise UserError(
                "the images hold NaN or infinite values. Remove those images, or give --dataset.dtype float32 "
                "to count such values as the lowest"
            )
        if self.is_float:
            if max(-self.low, self.high) > 1 + OVERSHOOT:
                raise UserError(
                    f"{found.lower()}, but floats must lie in [0, 1] or [-1, 1]. Scale them to that: "
                    "divide 8-bit levels by 255, and leave out any normalisation by mean and deviation"
                )
            return [
                f"{found}, so {self.black} is read as black and 1 as white, at 8 bits. "
                "--dataset.dtype float32 keeps their depth"
            ]
        if self.low < 0 or self.high > 255:
            raise UserError(
                f"{found.lower()}, but integers must lie in 0 to 255. Scale them to floats from 0 to 1, "
                "as images / 65535 does for 16 bits; they are then kept at 8 bits"
            )
        return []


def as_picture(pixels: np.ndarray, black: int) -> Image.Image:
    """From (H, W, C), where floats run from `black` to 1."""
    if pixels.shape[2] not in PICTURE_CHANNELS:
        raise UserError(f"an image has {pixels.shape[2]} channels, but the set is read as pictures, with 1, 3 or 4")
    if pixels.dtype.kind == "f":
        pixels = ((pixels.astype(np.float32) - black) * (255 / (1 - black))).round().clip(0, 255)
    elif pixels.dtype.kind == "b":
        pixels = pixels * 255
    return to_pil(pixels.astype(np.uint8, copy=False))
