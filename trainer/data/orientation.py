"""EXIF's orientations, from 1 to 8, which say how an image as it is stored must be turned to stand upright."""

import numpy as np
from PIL import ExifTags, Image

from trainer.data.colour import DEEP_MODES, to_eight_bit

UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)  # which swap the height and the width
FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}  # after that swap


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1  # damaged EXIF data does not stop a viewer from showing the picture


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """`UPRIGHT` for an array (H, W[, C])."""
    return np.flip(values.swapaxes(0, 1) if orientation in SIDEWAYS else values, FLIPPED_AXES.get(orientation, ()))


def upright_values(image: Image.Image) -> np.ndarray:
    """(H, W, C), at the image's own depth."""
    values = np.asarray(image if image.mode in DEEP_MODES else to_eight_bit(image))
    return upright(np.atleast_3d(values), orientation_of(image))  # asked last, as Pillow turns a TIFF while it loads
