"""One image file's bytes to the prepared pixels of an 8-bit picture."""

import io
import math
from functools import cache

import numpy as np
from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from trainer.data import colour
from trainer.data.entries import DIM_LEVEL, Remark
from trainer.data.formats import HEIC_SIGNATURE, PILLOW_FORMATS, PIXEL_LIMIT, SIGNATURE, TOO_LARGE, foreign_format
from trainer.data.framing import PICTURE_CHANNELS, Framing
from trainer.data.headers import NPY, TIFF, header_of, is_deep_png
from trainer.data.orientation import SIDEWAYS, UPRIGHT, orientation_of

OVERSAMPLING = 2  # a JPEG is decoded at this many times the size needed, or more, so that our filter has the last word
METADATA_BYTES = 2**28  # an editor's history in a PNG passes Pillow's own limit of 1 MB


@cache
def register_heic() -> None:
    try:
        import pillow_heif
    except ImportError:
        raise ValueError("HEIC needs an extra: pip install 'imago-diffusion[heic]'") from None
    pillow_heif.register_heif_opener()


def open_image(content: bytes) -> ImageFile.ImageFile:
    Image.MAX_IMAGE_PIXELS = PIXEL_LIMIT // 2  # Pillow refuses at twice its setting
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = METADATA_BYTES
    formats: tuple[str, ...] = PILLOW_FORMATS
    if HEIC_SIGNATURE.match(content) and b"avif" not in content[:64]:
        register_heic()
        formats = ("HEIF",)
    try:
        return Image.open(io.BytesIO(content), formats=formats)
    except Image.DecompressionBombError:
        raise ValueError(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ValueError(why_unidentified(content)) from None


def why_unidentified(content: bytes) -> str:
    if not content:
        return "empty file"
    if content.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; run `git lfs pull`"
    if content[:64].lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "a web page, not an image"
    if advice := foreign_format(start=content):
        return advice
    if SIGNATURE.match(content):
        return "a variant of its format that is not read, or not a whole file; if a viewer shows it, save it as PNG"
    return "not an image in a known format"


def opened(content: bytes) -> tuple[Image.Image, Remark]:
    """With remarks on what a picture cannot hold of the file."""
    header = header_of(content, None) if content.startswith((NPY, *TIFF)) or is_deep_png(content) else None
    unfit = f"it has {header.depth}, but the set is read as 8-bit pictures" if header else ""
    if header and header.is_array:
        if header.depth.number_type != "uint8" or header.depth.bands not in PICTURE_CHANNELS:
            raise ValueError(unfit)
        values = np.load(io.BytesIO(content), allow_pickle=False)
        values = values * np.uint8(255) if values.dtype == bool else values
        return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values), Remark(0)
    try:
        image = open_image(content)
        colour.rescale_transparent_colour(image)
        if image.format not in ("JPEG", "MPO"):
            image.load()  # a TIFF is turned upright as it loads
    except Exception:
        if header and not header.is_picture:
            raise ValueError(unfit) from None
        raise
    is_deep = header.depth.number_type != "uint8" if header else image.mode in colour.DEEP_MODES
    remarks = Remark.REDUCED if is_deep else Remark(0)
    if header and not header.is_picture and header.depth.bands > len(image.getbands()):
        remarks |= Remark.FEWER_CHANNELS
    elif header and image.mode in ("LA", "RGBA"):  # tools mark a fourth band so unasked, even if it is infrared
        remarks |= Remark.LAST_BAND_AS_ALPHA
    if header and header.has_more_pages:
        remarks |= Remark.FIRST_PAGE
    return image, remarks


def decode(content: bytes, framing: Framing) -> tuple[np.ndarray, Remark]:
    image, remarks = opened(content)
    pixels, more = framed(image, framing)
    if Remark.REDUCED in remarks and pixels[..., :3].max() <= DIM_LEVEL:
        more |= Remark.DIM
    return pixels, remarks | more


def framed(image: Image.Image, framing: Framing) -> tuple[np.ndarray, Remark]:
    """Turning and colour conversion come after the resize, where they cost almost nothing."""
    orientation = orientation_of(image)
    as_stored = framing.on_its_side() if orientation in SIDEWAYS else framing
    across, down = as_stored.scales(*image.size)
    remarks = Remark.UPSCALED if max(across, down) > 1 else Remark(0)

    needed = math.ceil(image.width * across * OVERSAMPLING), math.ceil(image.height * down * OVERSAMPLING)
    reduced = image.draft(None, needed)
    small = as_stored.resize(colour.to_eight_bit(image), reduced[1][2:] if reduced else image.size)
    if image.mode in colour.DEEP_MODES and np.asarray(small).max() <= DIM_LEVEL:
        remarks |= Remark.DIM
    if orientation in UPRIGHT:
        small = small.transpose(UPRIGHT[orientation])
    return framing.finish(colour.to_srgb(small, image.info.get("icc_profile"))), remarks
