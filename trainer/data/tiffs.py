"""A TIFF file's own values, turned upright, in any number type and any number of bands."""

import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from trainer.data.formats import PIXEL_LIMIT, TOO_LARGE
from trainer.data.framing import Depth
from trainer.data.headers import FEW_CHANNELS, Header, channel_axis, number_type
from trainer.data.orientation import SIDEWAYS, UPRIGHT, upright

COLOURS = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.RGB: 3, PHOTOMETRIC.YCBCR: 3}
ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


def has_twin_series(file: tifffile.TiffFile) -> bool:
    """A further series of another shape is a thumbnail or a slide's label."""
    return any(other.shape == file.series[0].shape for other in file.series[1:])


class Tiff:
    """Its first series at full resolution. Of slices, time points and plain pages, the first is read."""

    def __init__(self, content: bytes, wanted: int | None) -> None:
        self.content = content
        file = tifffile.TiffFile(io.BytesIO(content), _multifile=False)
        if has_twin_series(file) and file.is_shaped and file.series[0].axes == "YX":  # written page by page
            file = tifffile.TiffFile(io.BytesIO(content), _multifile=False, is_shaped=False)
        self.has_more_series = has_twin_series(file)
        self.series: Any = file.series[0]
        self.page: Any = self.series.keyframe
        shape, axes = self.series.shape, self.series.axes.replace("S", "C")
        if len(axes) == 3 and "C" not in axes:
            # tifffile calls an axis Q if it was given a bare array, which may have had its channels last.
            axis = channel_axis(shape, wanted) if axes == "QYX" else 0
            if shape[axis] == wanted or (axes == "QYX" and shape[axis] <= FEW_CHANNELS):
                axes = "YXC" if axis else "CYX"
        self.axes = axes
        self.orientation = self.page.tags.valueof("Orientation", 1)
        self.stored_size = shape[axes.index("Y")], shape[axes.index("X")]
        self.height, self.width = self.stored_size[::-1] if self.orientation in SIDEWAYS else self.stored_size
        self.bands = math.prod(length for length, axis in zip(shape, axes, strict=True) if axis == "C")

    @property
    def header(self) -> Header:
        page, kind = self.page, number_type(self.series.dtype)
        is_picture = page.photometric not in COLOURS  # a palette, CMYK or Lab
        if not is_picture and (kind == "uint8" or (kind == "uint16" and page.iccprofile)):
            has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] in ALPHA
            is_picture = self.bands == page.samplesperpixel == COLOURS[page.photometric] + has_alpha
        has_more = self.has_more_series or self.series.size > self.height * self.width * self.bands
        return Header(Depth(kind, self.bands), is_picture, has_more_pages=has_more)

    @property
    def nodata(self) -> float | None:
        return self.page.nodata if "GDAL_NODATA" in self.page.tags else None

    @property
    def is_plain_colour(self) -> bool:
        """Whether tifffile gives the grey or RGB bytes that a viewer shows."""
        page = self.page
        is_converted = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
        return page.bitspersample == 8 and (
            page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) or is_converted
        )

    def whole(self) -> np.ndarray:
        """(H, W, C)"""
        if self.series.size > 4 * PIXEL_LIMIT or self.height * self.width > PIXEL_LIMIT:
            raise ValueError(TOO_LARGE)
        values = self.series.asarray(maxworkers=1)[tuple(slice(None) if axis in "YXC" else 0 for axis in self.axes)]
        axes = [axis for axis in self.axes if axis in "YXC"]
        values = np.moveaxis(values, [axes.index("Y"), axes.index("X")], [0, 1]).reshape(*self.stored_size, -1)
        return upright(values, self.orientation)

    def strips(self) -> Iterator[np.ndarray]:
        """The same from the top down, one row of tiles at a time, so that a slide need not fit in memory."""
        page = self.page
        if self.series.shape != page.shape or page.imagedepth > 1 or self.orientation in UPRIGHT:
            yield self.whole()
            return
        planes, _, height, width, samples = page.shaped
        rows, columns = (page.tilelength, page.tilewidth) if page.is_tiled else (min(page.rowsperstrip, height), width)
        if rows * width > PIXEL_LIMIT:
            raise ValueError(TOO_LARGE)
        places = np.arange(len(page.dataoffsets)).reshape(planes, math.ceil(height / rows), -1)
        for row in range(places.shape[1]):
            strip = np.full((min(rows, height - row * rows), width, planes, samples), page.nodata, page.dtype)
            for (plane, column), place in np.ndenumerate(places[:, row]):
                start, size = page.dataoffsets[place], page.databytecounts[place]
                if start and size:  # a sparse file leaves its empty tiles out
                    tables = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}
                    tile = page.decode(self.content[start : start + size], int(place), **tables)[0][0]
                    part = strip[:, column * columns : (column + 1) * columns, plane]
                    part[:] = tile[: len(part), : part.shape[1]]
            yield strip.reshape(len(strip), width, -1)
