"""An input or a mask as pixels, through the decoders that read the training images."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from trainer.config.dataset import DatasetConfig
from trainer.config.run import Config
from trainer.data.bands import as_floats, decode_bands, raster_of, with_channels
from trainer.data.colour import DEEP_MODES, to_eight_bit
from trainer.data.cutting import at_own_size
from trainer.data.decode import framed, opened
from trainer.data.framing import Framing
from trainer.data.headers import NPY, as_npy, channel_axis, header_of
from trainer.data.orientation import orientation_of, upright, upright_values
from trainer.data.ranges import Levels, described, in_own_units
from trainer.data.sources.arrays import Extremes, as_picture, checked
from trainer.errors import UserError
from trainer.sampling.files import SAME_UNITS, Pixels
from trainer.sampling.inputs import Input
from trainer.text import cause, counted


def input_options(config: Config) -> DatasetConfig:
    """A paired model's inputs are framed like its data, but have channels and values of their own."""
    own = config.condition.model_dump(include={"channels", "range", "dtype"}) if config.condition.image else {}
    return config.dataset.model_copy(update=own).as_trained()


@contextmanager
def naming(source: Input) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # damaged files raise errors of every type
        raise UserError(f"{source.title} cannot be read: {cause(error)}") from None


def loaded(source: Input, channels: int) -> bytes | Image.Image | np.ndarray:
    """An image file's bytes, a PIL image, or an array (H, W, C)."""
    content = source.content
    if isinstance(content, Path):
        if not (stored := content.read_bytes()).startswith(NPY):
            return stored
        content = np.load(content, allow_pickle=False)
        if content.ndim == 3 and channel_axis(content.shape, channels) == 0:
            content = np.moveaxis(content, 0, -1)
    image = checked(content, "it")
    return content if isinstance(content, Image.Image) else image


def picture_of(content: bytes | Image.Image | np.ndarray) -> Image.Image:
    if not isinstance(content, np.ndarray):
        return opened(content)[0] if isinstance(content, bytes) else content
    (extremes := Extremes(content.dtype.kind == "f")).include(content)
    extremes.notes()  # which refuses values that are no picture's
    return as_picture(content, extremes.black)


def read_image(source: Input, options: DatasetConfig, size: tuple[int, int] | None) -> Pixels:
    """Framed to `size` as the training images were, or else whole."""
    fit = options.fit if size else "squash"
    framing = Framing(*size or (1, 1), options.channels or 3, fit, options.resample, options.background)
    with naming(source):
        content = loaded(source, framing.channels)
        if options.range:
            return deep_pixels(content, options, framing, is_whole=not size)
        levels, _ = (framed if size else at_own_size)(picture_of(content), framing)
        return Pixels(levels, levels)


def deep_pixels(
    content: bytes | Image.Image | np.ndarray, options: DatasetConfig, framing: Framing, is_whole: bool
) -> Pixels:
    """Unless they are resized, the values are the input's own, even those outside the range."""
    assert options.range
    if isinstance(content, Image.Image):
        content = upright_values(content)
    content = content if isinstance(content, bytes) else as_npy(content)
    depth, channels = header_of(content, framing.channels).depth, framing.channels
    takes_bytes = options.dtype == "uint8" or (min(options.range) >= 0 and 1 < max(options.range) <= 256)
    has_channels = depth.bands in (1, channels) or (depth.bands, channels) == (3, 1)
    if not has_channels or (depth.number_type == "uint8" and not takes_bytes):
        wanted = f"{counted(channels, 'channel')} of {options.dtype or 'float32'}, from {described(options.range)}"
        raise ValueError(f"it has {depth}, but the model takes {wanted}")
    raster = raster_of(content, framing := replace(framing, depth=depth))
    if is_whole or (raster.height, raster.width) == framing.shape[:2]:
        (stored,) = raster.strips
        levels = Levels(with_channels(as_floats(stored, raster.nodata), channels), options.range)[:]
        return Pixels(levels, in_own_units(with_channels(stored, channels), SAME_UNITS, options.dtype))
    levels = Levels(decode_bands(content, framing)[0], options.range)[:]
    return Pixels(levels, in_own_units(levels, options.range, options.dtype))


def read_mask(source: Input) -> np.ndarray:
    """(H, W), true where it is over half as bright as its brightest. So 1 can be white, and clear is black."""
    with naming(source):
        content = loaded(source, 1)
        if isinstance(content, bytes):
            content = opened(content)[0]
        if isinstance(content, Image.Image):
            orientation = orientation_of(content)
            content = content if content.mode in DEEP_MODES else to_eight_bit(content)
            content = content.convert("RGB") if content.mode == "CMYK" else content
            content = upright(np.atleast_3d(np.asarray(content)), orientation)
        has_alpha = content.shape[2] in (2, 4)
        brightness = np.nan_to_num((content[..., :-1] if has_alpha else content).max(axis=2).astype(np.float32))
        brightness *= content[..., -1] if has_alpha else 1
        return brightness > max(0, brightness.max() / 2)
