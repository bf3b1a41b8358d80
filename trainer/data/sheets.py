"""Grids for people to look at: enlarged, and with captions."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from trainer.data.pictures import GAP, to_pil
from trainer.data.ranges import as_bytes
from trainer.text import printable

SHOWN_SIDE, MOST_SHEET_SIDE = 96, 4096
CAPTION_HEIGHT, FONT_SIZE = 20, 13
# Pillow's own font has little beyond ASCII. These come with Linux and macOS.
SYSTEM_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "NotoSansCJK-Regular.ttc")
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@cache
def fonts() -> list[Font]:
    found = [ImageFont.load_default(FONT_SIZE)]
    for name in SYSTEM_FONTS:
        with suppress(OSError):
            found.append(ImageFont.truetype(name, FONT_SIZE))
    return found


@cache
def has_letter(font: Font, letter: str) -> bool:
    return letter == " " or bytes(font.getmask(letter)) != bytes(font.getmask("\U0010ffff"))


def lettered(caption: str, width: int) -> tuple[str, Font]:
    """Cut to the width. What no font can draw is spelt in escapes, since a row of boxes would name no class."""
    text = printable(caption)[:200]
    font = next((font for font in fonts() if all(has_letter(font, letter) for letter in text)), None)
    if font is None:
        text, font = text.encode("ascii", "backslashreplace").decode(), fonts()[0]
    while font.getlength(text) > width and len(text) > 4:
        text = f"{text[:-4]}..."
    return text, font


def sheet(images: np.ndarray, columns: int, captions: Sequence[str] = ()) -> Image.Image:
    """(N, H, W, C) in rows, each pixel as a whole number of pixels. An empty caption leaves room for the one before."""
    images = as_bytes(images)
    count, height, width, channels = images.shape
    columns = min(columns, count)
    rows, strip = -(-count // columns), CAPTION_HEIGHT if any(captions) else 0
    zoom = max(1, min(-(-SHOWN_SIDE // max(height, width)), MOST_SHEET_SIDE // max(rows * height, columns * width)))
    across, down = zoom * width + GAP, zoom * height + GAP + strip
    pixels = np.full((rows * down - GAP, columns * across - GAP, channels), 255, np.uint8)
    for index, image in enumerate(images):
        top, left = index // columns * down + strip, index % columns * across
        pixels[top : top + zoom * height, left : left + zoom * width] = image.repeat(zoom, 0).repeat(zoom, 1)
    picture = to_pil(pixels).copy()
    draw = ImageDraw.Draw(picture)
    for index, caption in enumerate(captions):
        if caption:
            row, column = divmod(index, columns)
            rest_of_row = captions[index + 1 : (row + 1) * columns]
            span = next((step for step, other in enumerate(rest_of_row, 1) if other), columns - column)
            text, font = lettered(caption, span * across - 2 * GAP)
            draw.text((column * across + 1, row * down + 3), text, "black", font)
    return picture


def class_sheet(images: np.ndarray, columns: int, labels: Sequence[int], classes: Sequence[str]) -> Image.Image:
    """A class is named where it begins, and again on each row."""
    captions = [
        classes[label] if label >= 0 and (index % columns == 0 or label != labels[index - 1]) else ""
        for index, label in enumerate(labels)
    ]
    return sheet(images, columns, captions)
