"""What an image file holds, by its header, and from that whether a set is ordinary pictures or keeps its depth."""

import io
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from trainer.data.formats import PICKLE
from trainer.data.framing import PICTURE_CHANNELS, Depth, Framing
from trainer.errors import UserError
from trainer.text import counted

if TYPE_CHECKING:  # importing pydantic would double a decoding process's start-up
    from trainer.config.dataset import DatasetConfig

NPY, PNG, TIFF = b"\x93NUMPY", b"\x89PNG", (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")
FEW_CHANNELS = 16  # an axis that is longer may as well count images


class Header(NamedTuple):
    depth: Depth
    is_picture: bool
    """It is made to be looked at: it has 8 bits and the usual channels, or else a colour profile."""
    is_array: bool = False
    has_more_pages: bool = False


class ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype


def array_header(stream: IO[bytes]) -> ArrayHeader:
    """Leaves the stream at the first value of a .npy file."""
    version = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    header = ArrayHeader(*read(stream))
    if header.dtype.hasobject:
        raise ValueError(f"it holds {PICKLE}")
    return header


def as_npy(array: np.ndarray) -> bytes:
    np.save(stream := io.BytesIO(), array, allow_pickle=False)
    return stream.getvalue()


def number_type(dtype: np.dtype) -> str:
    """The one of `--dataset.dtype` that suits it."""
    if dtype.kind == "f":
        return "float32"
    return next((name for name in ("uint8", "uint16", "int16") if np.can_cast(dtype, name)), "int32")


def channel_axis(shape: Sequence[int], wanted: int | None) -> int:
    """0 or 2: the end that has the `wanted` length, or that leaves a square, or else the shorter one."""
    first, middle, last = shape
    likely = 0 if first != middle and (middle == last or first < last) else 2
    return 2 - likely if shape[likely] != wanted and shape[2 - likely] == wanted else likely


def header_of(content: bytes, wanted: int | None) -> Header:
    """`wanted` is the number of channels that the user has named."""
    from trainer.data import colour, decode

    if content.startswith(NPY):
        (_, _, channels), _, dtype = array_header(io.BytesIO(content))
        # A fourth channel is as often infrared as transparency, and as a band it loses nothing.
        is_picture = number_type(dtype) == "uint8" and channels in (1, 3)
        return Header(Depth(number_type(dtype), channels), is_picture, is_array=True)
    if content.startswith(TIFF):
        from trainer.data.tiffs import Tiff

        with suppress(Exception):  # Pillow has a say too, and names the fault
            return Tiff(content, wanted).header
    image = decode.open_image(content)
    if is_deep_png(content):
        return Header(Depth("uint16", 3 if image.mode == "RGB" else 1), has_colour_meaning(image.info))
    if image.mode in colour.DEEP_MODES:
        return Header(Depth("float32" if image.mode == "F" else "uint16", 1), False)
    return Header(Depth("uint8", len(colour.eight_bit_mode(image))), True)


def is_deep_png(content: bytes) -> bool:
    """16-bit grey or colour, without an alpha channel."""
    return content.startswith(PNG) and content[24:26] in (b"\x10\0", b"\x10\2")


def has_colour_meaning(info: dict) -> bool:
    return any(key in info for key in ("icc_profile", "srgb", "transparency"))


def settled(framing: Framing, headers: Sequence[Header], options: "DatasetConfig") -> Framing:
    """A set is what most of these images are, unless the options say otherwise."""
    deep = [header for header in headers if not header.is_picture]
    keeps_depth = 2 * len(deep) > len(headers) if options.keeps_depth is None else options.keeps_depth
    if not (keeps_depth and headers):
        own = {header.depth.bands if header.is_array else 3 for header in headers}
        channels = options.channels or (1 if own == {1} else 3)
        if channels not in PICTURE_CHANNELS:
            raise UserError(f"--dataset.channels is {channels}, but ordinary pictures are read with 1, 3 or 4")
        return replace(framing, channels=channels)
    ((depth, _),) = Counter(header.depth for header in deep or headers).most_common(1)
    channels = options.channels or depth.bands
    if depth.bands not in (1, channels) and (depth.bands, channels) != (3, 1):
        raise UserError(
            f"the images have {counted(depth.bands, 'channel')}, but {channels} are needed, "
            "by --dataset.channels, the autoencoder or a trained model"
        )
    return replace(framing, channels=channels, depth=depth)
