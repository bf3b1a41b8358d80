"""Arrays of pixels as pictures to look at."""

from pathlib import Path

import numpy as np
from PIL import Image

from trainer.data.ranges import as_bytes
from trainer.files import replacing

GAP = 2


def to_pil(image: np.ndarray) -> Image.Image:
    """From (H, W, C): a picture's bytes, or levels in any number of channels."""
    image = as_bytes(image)
    return Image.fromarray(np.ascontiguousarray(image[..., 0] if image.shape[-1] == 1 else image))


def grid(images: np.ndarray, columns: int) -> Image.Image:
    """(N, H, W, C) in rows. The gaps are white, or clear where the images have transparency."""
    images = as_bytes(images)
    count, height, width, channels = images.shape
    columns = min(columns, count)
    rows = -(-count // columns)
    sheet = np.full((rows * (height + GAP) - GAP, columns * (width + GAP) - GAP, channels), 255, np.uint8)
    sheet[..., 3:] = 0
    for index, image in enumerate(images):
        top, left = index // columns * (height + GAP), index % columns * (width + GAP)
        sheet[top : top + height, left : left + width] = image
    return to_pil(sheet)


def save_picture(picture: Image.Image, path: Path, **options: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        picture.save(partial, None, **options)
