import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from tests.data.files import encoded
from trainer.data.decode import decode, register_heic
from trainer.data.entries import Remark
from trainer.data.framing import Framing

RED, GREEN, BLUE, BLACK, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255)


def pixels(content, height=8, width=8, **options):
    return decode(content, Framing(height, width, **options))[0].astype(int)


def quadrants(width=96, height=64):
    return Image.fromarray(np.uint8([[RED, GREEN], [BLUE, BLACK]])).resize((width, height), Image.Resampling.NEAREST)


def corners(image):
    return np.array([image[1, 1], image[1, -2], image[-2, 1], image[-2, -2]])


def png(width, height, depth, colour_type, row, **chunks):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"\0" + row), "IEND": b""}
    bodies = [name.encode() + data for name, data in chunks.items()]
    parts = [struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies]
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


@pytest.mark.parametrize(
    "format, mode",
    [(format, "RGB") for format in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF")]
    + [("PNG", "P"), ("JPEG", "CMYK"), ("TIFF", "CMYK"), ("TIFF", "LAB")],
)
def test_formats_and_modes_keep_their_colours(format, mode):
    pillow_heif.register_heif_opener()
    found = corners(pixels(encoded(quadrants().convert(mode), format), 16, 16))
    assert abs(found - [RED, GREEN, BLUE, BLACK]).max() < 25


def test_heic_without_the_extra_names_it(monkeypatch):
    register_heic.cache_clear()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match=r"imago-diffusion\[heic\]"):
        pixels(b"\0\0\0\x18ftypheic" + bytes(40))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(format, orientation):
    pillow_heif.register_heif_opener()
    stored = quadrants()
    stored.getexif()[0x112] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse turn
    stored = ImageOps.exif_transpose(stored)
    exif = Image.Exif()
    exif[0x112] = orientation
    result = pixels(encoded(stored, format, exif=exif.tobytes()), 16, 24, fit="pad")
    assert abs(corners(result) - [RED, GREEN, BLUE, BLACK]).max() < 25


def test_a_colour_profile_is_applied_and_a_damaged_one_is_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    for mode in ("RGB", "RGBA"):
        assert abs(pixels(encoded(Image.new(mode, (8, 8), "red"), icc_profile=swapped)) - BLUE).max() <= 2
    assert (pixels(encoded(Image.new("RGB", (8, 8), "red"), icc_profile=b"nonsense")) == RED).all()


@pytest.mark.parametrize("format, dtype, white", [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "f4", 1)])
def test_deep_grey_is_scaled(format, dtype, white):
    ramp = Image.fromarray((np.arange(256)[None] * white / 255).astype(dtype))
    assert pixels(encoded(ramp, format), 1, 256, channels=1).ravel().tolist() == list(range(256))


def test_deep_values_with_no_obvious_white_are_reported():
    assert decode(encoded(Image.new("I;16", (8, 8), 4000)), Framing(8, 8))[1] == Remark.DIM | Remark.REDUCED
    with pytest.raises(ValueError, match="values run from"):
        pixels(encoded(Image.new("F", (8, 8), 300.0), "TIFF"))


@pytest.mark.parametrize(
    "content",
    [
        encoded(Image.fromarray(np.uint8([[(9, 99, 9, 0), (0, 0, 0, 255)]]))),
        encoded(Image.fromarray(np.uint8([[(99, 0), (0, 255)]]))),
        png(2, 1, 8, 3, b"\0\1", PLTE=b"abc\0\0\0", tRNS=b"\0"),
        png(2, 1, 4, 0, b"\x70", tRNS=b"\0\7"),
        png(2, 1, 16, 0, b"\x12\x34\0\0", tRNS=b"\x12\x34"),
        png(2, 1, 16, 2, b"\x12\x34" * 3 + bytes(6), tRNS=b"\x12\x34" * 3),
    ],
    ids=["rgba", "grey-alpha", "palette", "4-bit-key", "16-bit-key", "48-bit-key"],
)
def test_the_colour_under_transparency_never_shows(content):
    assert pixels(content, 1, 2, background="#ff0000").tolist() == [[[255, 0, 0], [0, 0, 0]]]
    assert pixels(content, 1, 2, channels=4).tolist() == [[[255, 255, 255, 0], [0, 0, 0, 255]]]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in (RED, BLUE))
    assert abs(pixels(encoded(first, format, save_all=True, append_images=[second])) - RED).max() < 5


def test_the_pixel_limit_is_above_cameras_and_read_from_the_header():
    with pytest.raises(ValueError, match="500 megapixels"):
        pixels(png(30_000, 30_000, 1, 0, b""))


def test_fits():
    bands = encoded(Image.fromarray(np.uint8([[RED, GREEN, GREEN, GREEN, BLUE]])).resize((200, 40), 0))
    assert (pixels(bands) == GREEN).all()
    assert (pixels(bands, 40, 40, fit="squash")[:, [0, 20, -1]] == [RED, GREEN, BLUE]).all()
    padded = pixels(bands, 40, 40, fit="pad")
    assert (padded[:16] == WHITE).all() and (padded[24:] == WHITE).all() and (padded[16:24, 0] == RED).all()


def test_fine_detail_is_averaged_and_not_aliased():
    checks = Image.fromarray(np.indices((200, 200)).sum(axis=0) % 2 == 0)
    assert abs(pixels(encoded(checks), 28, 28) - 128).max() <= 3


@pytest.mark.parametrize("resample", ["nearest", "box"])
@pytest.mark.parametrize("stored, wanted", [(8, 1), (3, 1), (1, 4), (6, 2)])
def test_pixel_art_stays_exact(resample, stored, wanted):
    sprite = np.uint8([RED, GREEN, BLUE, WHITE])[np.random.default_rng(0).integers(0, 4, (16, 16))]
    content = encoded(Image.fromarray(sprite.repeat(stored, 0).repeat(stored, 1)).quantize(4))
    result = pixels(content, 16 * wanted, 16 * wanted, resample=resample)
    assert np.array_equal(result, sprite.repeat(wanted, 0).repeat(wanted, 1))


def test_a_png_with_megabytes_of_metadata_is_read():
    (notes := PngImagePlugin.PngInfo()).add_itxt("history", "edit " * 400_000, zip=True)
    for extra in ({"pnginfo": notes}, {"icc_profile": bytes(1_500_000)}):
        assert (pixels(encoded(Image.new("RGB", (8, 8), "red"), **extra)) == RED).all()


def test_a_jpeg_decoded_at_reduced_size_matches_a_full_decode():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)).resize((803, 601))
    assert abs(pixels(encoded(noise, "JPEG", quality=95), 24, 24) - pixels(encoded(noise), 24, 24)).mean() < 1.5


sides = st.integers(1, 90)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(sides, sides, sides, sides, st.sampled_from([1, 3, 4]), st.sampled_from(["crop", "pad", "squash"]))
def test_any_shape_gives_the_size_and_commutes_with_mirroring(source_w, source_h, height, width, channels, fit):
    source = Image.fromarray(np.random.default_rng(0).integers(60, 160, (source_h, source_w, 3), np.uint8))
    result = pixels(encoded(source), height, width, channels=channels, fit=fit)
    assert result.shape == (height, width, channels)
    is_picture = result[..., 0] < 255
    assert is_picture.all(axis=0).any() or is_picture.all(axis=1).any()
    if fit != "pad":
        mirrored = pixels(encoded(ImageOps.mirror(source)), height, width, channels=channels, fit=fit)
        assert is_picture.all() and abs(mirrored[:, ::-1] - result).max() <= 2
