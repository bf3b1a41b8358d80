"""Any depth and colour space to 8-bit sRGB, as a picture viewer shows it."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

DEEP_MODES = ("I;16", "I;16B", "I;16L", "I;16N", "I", "F")


def rescale_transparent_colour(image: ImageFile.ImageFile) -> None:
    """Pillow brings a PNG's pixels to 8 bits and leaves its transparent colour at the file's depth. Call unloaded."""
    if image.format == "PNG" and (key := image.info.get("transparency")) is not None:
        stored_as = image.tile[0].args
        if stored_as in ("L;2", "L;4"):
            levels = 3 if stored_as == "L;2" else 15
            image.info["transparency"] = (key & levels) * 255 // levels
        elif stored_as == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in key)


def from_deep_grey(image: Image.Image) -> Image.Image:
    """`convert` would clip these at 255."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    white = 1 if image.mode == "F" else 4095 if tags.get(BITSPERSAMPLE) == (12,) else 65535
    if not (values.min() >= -0.01 * white and values.max() <= 1.01 * white):
        raise ValueError(
            f"its values run from {values.min()} to {values.max()}, not within 0 to {white}; see --dataset.range"
        )
    levels = (values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    grey = Image.fromarray(255 - levels if tags.get(PHOTOMETRIC_INTERPRETATION) == 0 else levels)
    if (key := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != key).convert("L"))
    return grey


def eight_bit_mode(image: Image.Image) -> str:
    """L, LA, RGB, RGBA or CMYK: the modes that can be resized with a filter."""
    mode = "L" if image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    return f"{mode}A" if image.has_transparency_data else mode


def to_eight_bit(image: Image.Image) -> Image.Image:
    if image.mode in DEEP_MODES:
        return from_deep_grey(image)
    return image if image.mode == (mode := eight_bit_mode(image)) else image.convert(mode)


@lru_cache(maxsize=16)
def transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None  # viewers, too, ignore a profile that is damaged or made for another colour space


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    mode = image.mode.removesuffix("A")
    if profile and (transform := transform_to_srgb(profile, mode)):
        converted = transform.apply(image.convert(mode))
        if mode != image.mode:
            converted.putalpha(image.getchannel("A"))
        return converted
    return image.convert("RGB") if mode == "CMYK" else image
