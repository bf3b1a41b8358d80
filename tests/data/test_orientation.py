"""Deep images are turned upright as Pillow turns a picture."""

import numpy as np
import pytest
from imagecodecs import png_encode
from PIL import ExifTags, Image, ImageOps

from tests.data.files import encoded, tiff
from trainer.config.dataset import DatasetConfig
from trainer.data.bands import decode_bands
from trainer.data.cutting import cut
from trainer.data.framing import Depth, Framing
from trainer.data.prepare import prepare
from trainer.data.sources.memory import offered

pytestmark = pytest.mark.usefixtures("decoding_in_process")
STORED = np.arange(16 * 32, dtype=np.uint16).reshape(16, 32) * 100


def marked(values, orientation):
    image = Image.fromarray(values)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return image


def png(image):
    return encoded(image, exif=image.getexif())


def tiled_tiff(values, orientation):
    return tiff(values, tile=(16, 16), extratags=[(ExifTags.Base.Orientation, "H", 1, orientation)])


def colour_png(orientation):
    """Pillow cannot write one of 16 bits, so it only supplies the EXIF chunk."""
    grey, colour = png(marked(STORED, orientation)), png_encode(np.dstack([STORED] * 3))
    header_end, chunk = 33, grey[grey.index(b"eXIf") - 4 : grey.index(b"IDAT") - 4]
    return colour[:header_end] + chunk + colour[header_end:]


def pasted(content, framing, shape):
    whole = np.zeros(shape)
    for top, left, patch in (each for row in cut(content, framing) for each in row):
        whole[top : top + 8, left : left + 8] = np.frombuffer(patch.pixels, framing.dtype).reshape(8, 8)
    return whole


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_files_and_tiled_pictures_stand_upright(orientation):
    shown = np.asarray(ImageOps.exif_transpose(marked(STORED, orientation)))
    files = [(png(marked(STORED, orientation)), 1), (colour_png(orientation), 3), (tiled_tiff(STORED, orientation), 1)]
    for content, bands in files:
        values, _ = decode_bands(content, Framing(*shown.shape, bands, depth=Depth("uint16", bands)))
        assert np.array_equal(values[..., 0], shown)
    deep, plain = (Framing(8, 8, 1, "patches", depth=depth) for depth in (Depth("uint16", 1), None))
    assert np.array_equal(pasted(tiled_tiff(STORED, orientation), deep, shown.shape), shown)
    picture = tiled_tiff((STORED // 256).astype(np.uint8), orientation)
    assert np.array_equal(pasted(picture, plain, shown.shape), shown // 256)


@pytest.mark.parametrize("values", [STORED, (STORED // 256).astype(np.uint8)])
def test_pil_images_that_keep_their_values_stand_upright(values):
    with offered([marked(values, 6)]) as name:
        images = prepare(name, (32, 16), DatasetConfig(range=(0, 65535)))
    assert np.array_equal(images.values[0, ..., 0], np.rot90(values, -1))
