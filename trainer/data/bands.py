"""An image that keeps its depth: from a file's bytes to float32 values in its own units, with NaN for missing ones."""

import io
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainer.data.decode import open_image
from trainer.data.entries import Remark
from trainer.data.framing import Framing
from trainer.data.headers import NPY, TIFF, header_of, is_deep_png
from trainer.data.orientation import orientation_of, upright, upright_values

LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
LARGEST_VALUE = 1e30  # beyond it lie only the marks that tools put for "no data"


class Raster(NamedTuple):
    height: int
    width: int
    strips: Iterable[np.ndarray]
    """Each (rows, W, C), from the top down."""
    remarks: Remark = Remark(0)
    nodata: float | None = None


def raster_of(content: bytes, framing: Framing) -> Raster:
    """Raises unless the file is of the set's own kind."""
    assert framing.depth
    header = header_of(content, framing.depth.bands)
    if not header.depth.is_like(framing.depth):
        raise ValueError(f"it has {header.depth}, where the first images have {framing.depth}")
    if content.startswith(TIFF):
        from trainer.data.tiffs import Tiff

        tiff = Tiff(content, framing.depth.bands)
        strips = tiff.strips() if framing.fit == "patches" else [tiff.whole()]
        remarks = Remark.FIRST_PAGE if header.has_more_pages else Remark(0)
        return Raster(tiff.height, tiff.width, strips, remarks, tiff.nodata)
    if content.startswith(NPY):
        values = np.load(io.BytesIO(content), allow_pickle=False)
    elif is_deep_png(content) and header.depth.bands == 3:
        from imagecodecs import png_decode  # Pillow would keep only the upper 8 bits

        values = upright(png_decode(content)[..., :3], orientation_of(open_image(content)))
    else:
        values = upright_values(open_image(content))
    return Raster(values.shape[0], values.shape[1], [values])


def as_floats(values: np.ndarray, nodata: float | None) -> np.ndarray:
    if values.dtype.kind not in "buif":
        raise ValueError(f"it holds {values.dtype} values; save their parts as channels")
    floats = values.astype(np.float32)
    if values.dtype.kind == "f":
        floats[~(np.abs(floats) < LARGEST_VALUE)] = np.nan
    if nodata is not None:
        floats[values == nodata] = np.nan
    return floats


def with_channels(values: np.ndarray, channels: int) -> np.ndarray:
    """Grey is repeated, and colour gives its brightness."""
    if values.shape[2] == channels:
        return values
    return values.repeat(channels, 2) if values.shape[2] == 1 else values @ LUMA


def resized(plane: np.ndarray, framing: Framing) -> np.ndarray:
    def resize(values: np.ndarray) -> np.ndarray:
        return np.array(framing.resize(Image.fromarray(values), (plane.shape[1], plane.shape[0])))

    if not (is_missing := np.isnan(plane)).any():
        return resize(plane).clip(plane.min(), plane.max())  # a filter's ringing would make up values
    known = plane[~is_missing]
    small = resized(np.where(is_missing, known.mean() if known.size else np.float32(0), plane), framing)
    small[resize(is_missing.astype(np.float32)) > 0.5] = np.nan
    return small


def decode_bands(content: bytes, framing: Framing) -> tuple[np.ndarray, Remark]:
    height, width, (values,), remarks, nodata = raster_of(content, framing)
    if (height, width) == framing.shape[:2]:
        small = as_floats(values, nodata)
    else:
        small = np.dstack([resized(as_floats(plane, nodata), framing) for plane in np.moveaxis(values, 2, 0)])
    if max(framing.scales(width, height)) > 1:
        remarks |= Remark.UPSCALED
    if np.isnan(small).any():
        remarks |= Remark.MISSING_VALUES
    framed = np.full(framing.shape, np.nan, np.float32)
    top, left = (framing.height - small.shape[0]) // 2, (framing.width - small.shape[1]) // 2
    framed[top : top + small.shape[0], left : left + small.shape[1]] = with_channels(small, framing.channels)
    return framed, remarks
