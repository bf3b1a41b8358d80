"""One image file to the patches that cover it, at its own resolution."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import Image

from trainer.data.bands import Raster, as_floats, raster_of, with_channels
from trainer.data.decode import framed, opened
from trainer.data.entries import Decoded, Remark
from trainer.data.framing import Framing
from trainer.data.headers import TIFF
from trainer.data.orientation import SIDEWAYS, orientation_of

LARGEST_READ_WHOLE = 2**26  # pixels of a TIFF
Row = list[tuple[int, int, Decoded]]
"""Patches side by side, each with its top and left."""


def at_own_size(image: Image.Image, framing: Framing) -> tuple[np.ndarray, Remark]:
    width, height = image.size[::-1] if orientation_of(image) in SIDEWAYS else image.size
    return framed(image, replace(framing, height=height, width=width))


def picture_raster(content: bytes, framing: Framing) -> Raster:
    if content.startswith(TIFF):
        from trainer.data.tiffs import Tiff

        def shown(strip: np.ndarray) -> np.ndarray:
            image = Image.fromarray(strip[..., 0] if tiff.bands == 1 else strip)
            image.info["icc_profile"] = tiff.page.iccprofile
            return at_own_size(image, framing)[0]

        with suppress(Exception):  # Pillow has a say too, and names the fault
            tiff = Tiff(content, None)
            is_large = tiff.page.is_tiled or tiff.height * tiff.width > LARGEST_READ_WHOLE
            if is_large and tiff.header.is_picture and tiff.is_plain_colour and not tiff.header.has_more_pages:
                return Raster(tiff.height, tiff.width, map(shown, tiff.strips()))
    image, remarks = opened(content)
    pixels, more = at_own_size(image, framing)
    return Raster(pixels.shape[0], pixels.shape[1], [pixels], remarks | more)


def starts(length: int, side: int) -> list[int]:
    """The last patch lies against the far edge, and so may overlap the one before."""
    return [*range(0, length - side, side), length - side]


def rows_from(strips: Iterable[np.ndarray], tops: Iterable[int], height: int) -> Iterator[np.ndarray]:
    """`height` rows from each top down, with no more strips in memory than those need."""
    parts: list[np.ndarray] = []
    strips, first = iter(strips), 0
    for top in tops:
        while first + sum(map(len, parts)) < top + height:
            parts.append(next(strips))
        held = (parts[0] if len(parts) == 1 else np.concatenate(parts))[top - first :]
        parts, first = [held], top
        yield held[:height]


def cut(content: bytes, framing: Framing) -> Iterator[Row]:
    raster = raster_of(content, framing) if framing.depth else picture_raster(content, framing)
    if raster.height < framing.height or raster.width < framing.width:
        raise ValueError(f"at {raster.height}x{raster.width} it is smaller than a patch; lower --size")
    tops = starts(raster.height, framing.height)
    for top, rows in zip(tops, rows_from(raster.strips, tops, framing.height), strict=True):
        row = []
        for left in starts(raster.width, framing.width):
            patch, remarks = rows[:, left : left + framing.width], raster.remarks
            if framing.depth:
                patch = with_channels(as_floats(patch, raster.nodata), framing.channels)
                if np.isnan(patch).any():
                    remarks |= Remark.MISSING_VALUES
            row.append((top, left, Decoded.of(patch, remarks)))
        yield row
