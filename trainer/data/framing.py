"""From a picture of any shape to the pixels that the model sees."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainer.text import counted

PICTURE_CHANNELS = (1, 3, 4)


class Depth(NamedTuple):
    """What an image's values are in its source."""

    number_type: str
    bands: int

    def __str__(self) -> str:
        return f"{counted(self.bands, 'channel')} of {self.number_type}"

    def is_like(self, other: "Depth") -> bool:
        """Whether one set can hold both. Bytes, wider integers and floats differ in their units."""
        are_wide_integers = not {self.number_type, other.number_type} & {"uint8", "float32"}
        return self.bands == other.bands and (self.number_type == other.number_type or are_wide_integers)


@dataclass(frozen=True)
class Framing:
    """Every setting that prepared pixels depend on."""

    height: int
    width: int
    channels: int = 3
    fit: str = "crop"
    resample: str = "lanczos"
    background: str = "#ffffff"
    depth: Depth | None = None
    """Of a set that keeps its values, and is not read as 8-bit pictures."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<f4" if self.depth else "u1")

    @property
    def image_bytes(self) -> int:
        return self.height * self.width * self.channels * self.dtype.itemsize

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def on_its_side(self) -> "Framing":
        return replace(self, height=self.width, width=self.height)

    def scales(self, width: float, height: float) -> tuple[float, float]:
        """How much a picture of this size is magnified, across and down."""
        across, down = self.width / width, self.height / height
        if self.fit == "squash":
            return across, down
        scale = max(across, down) if self.fit == "crop" else min(across, down)
        return scale, scale

    def resize(self, image: Image.Image, extent: tuple[float, float]) -> Image.Image:
        """`extent` is the picture's exact size, which is fractional in a JPEG that was decoded at reduced size."""
        width, height = extent
        across, down = self.scales(width, height)
        left, top = max(0.0, (width - self.width / across) / 2), max(0.0, (height - self.height / down) / 2)
        size = min(self.width, max(1, round(width * across))), min(self.height, max(1, round(height * down)))
        return image.resize(size, Image.Resampling[self.resample.upper()], (left, top, width - left, height - top))

    def finish(self, image: Image.Image) -> np.ndarray:
        """Centre a resized picture on the background, or with 4 channels on nothing. Gives (H, W, C)."""
        has_alpha = image.mode in ("LA", "RGBA")
        if has_alpha or image.size != (self.width, self.height):
            image = image.convert("RGBA" if has_alpha else "RGB")
            corner = (self.width - image.width) // 2, (self.height - image.height) // 2
            canvas = Image.new("RGB", (self.width, self.height), self.background)
            if self.channels == 4:
                # Wholly clear pixels take the background, so that a colour which nobody can see is not learnt.
                canvas.putalpha(0)
                visible = image.getchannel("A").point([0] + [255] * 255) if has_alpha else None
                canvas.paste(image, corner, visible)
            else:
                canvas.paste(image, corner, image if has_alpha else None)
            image = canvas
        mode = {1: "L", 3: "RGB", 4: "RGBA"}[self.channels]
        return np.asarray(image if image.mode == mode else image.convert(mode)).reshape(self.shape)
