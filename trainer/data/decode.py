"""One image file's bytes to prepared pixels."""

import io
import math
from functools import cache

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from trainer.data import colour
from trainer.data.entries import Remark
from trainer.data.formats import HEIC_SIGNATURE, PILLOW_FORMATS, PIXEL_LIMIT, SIGNATURE, foreign_format
from trainer.data.framing import Framing

UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
OVERSAMPLING = 2  # a JPEG is decoded at this many times the size needed, or more, so that our filter has the last word
METADATA_BYTES = 2**28  # an editor's history in a PNG passes Pillow's own limit of 1 MB
DIM_LEVEL = 16  # 12-bit values in a 16-bit file reach no higher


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
        raise ValueError(f"larger than the limit of {PIXEL_LIMIT // 10**6} megapixels") from None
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


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1  # damaged EXIF data does not stop a viewer from showing the picture


def decode(content: bytes, framing: Framing) -> tuple[np.ndarray, Remark]:
    image = open_image(content)
    colour.rescale_transparent_colour(image)
    if image.format not in ("JPEG", "MPO"):
        image.load()  # a TIFF is turned upright as it loads
    return framed(image, framing)


def framed(image: Image.Image, framing: Framing) -> tuple[np.ndarray, Remark]:
    """Turning and colour conversion come after the resize, where they cost almost nothing."""
    orientation = orientation_of(image)
    as_stored = framing.on_its_side() if 5 <= orientation <= 8 else framing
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
