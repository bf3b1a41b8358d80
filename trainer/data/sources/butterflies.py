"""The built-in set: butterflies drawn by code, each a function of its index."""

import colorsys
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from trainer.data.entries import Contents, Decoded, Prepared, Source, content_id
from trainer.data.framing import Framing

COUNT = 2000
STAMP = "butterflies 2"  # change it with the drawing or the cells
Colour = tuple[int, int, int]
CREAM = (255, 248, 228)

# Points are complex numbers: x to the right of the body, y downwards, in a picture that spans -1 to 1.
# An outline starts at the wing's root and goes clockwise.
FOREWING = (0, 0.14 - 0.32j, 0.50 - 0.62j, 0.95 - 0.74j, 0.97 - 0.50j, 0.80 - 0.22j, 0.76 + 0.10j, 0.35 + 0.10j, 0)
HINDWING = (0, 0.30 - 0.06j, 0.70 + 0.00j, 0.78 + 0.32j, 0.62 + 0.62j, 0.36 + 0.80j, 0.12 + 0.70j, 0.04 + 0.30j, 0)

# Outlines vary smoothly. These part the words for them, and a butterfly within a margin of a border gets no word.
TALL_RISE, RISE_MARGIN = 0.72, 0.04
BROAD_HINDWING, HINDWING_MARGIN = 0.755, 0.025
PINK_HUE = 292  # beyond it, an emperor is as pink as it is purple
# A phrasing's parts are each left out if their word is missing.
PHRASINGS = (
    ("a", " {colour}", " butterfly", " with {shape} wings"),
    ("a drawing of a", " {colour}", " butterfly", " that has {shape} wings"),
    ("a butterfly", " with {shape} wings", " in {colour}"),
    ("a picture of a butterfly", ", coloured {colour}", ", whose wings are {shape}"),
)


@cache
def spline_weights(controls: int) -> np.ndarray:
    """Chaikin's corner cutting as a matrix, from control points to points on a smooth curve."""
    points = np.eye(controls)
    for _ in range(3):
        cuts = np.stack([0.75 * points[:-1] + 0.25 * points[1:], 0.25 * points[:-1] + 0.75 * points[1:]], axis=1)
        points = np.concatenate([points[:1], cuts.reshape(-1, controls), points[-1:]])
    return points


class Painter:
    """Paints the right half of a butterfly."""

    def __init__(self, side: int, seed: int, background: str | None) -> None:
        # Only random() is promised to give the same numbers in every version of Python.
        self.random = random.Random(seed).random
        self.image = Image.new("RGB" if background else "RGBA", (side // 2, side), background or 0)
        self.draw = ImageDraw.Draw(self.image)
        self.unit = side / 2 * self.between(0.92, 1.02)
        self.origin = side / 2 * 1j
        self.ink = self.colour(self.between(0, 360), 0.35, self.between(0.10, 0.17))

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self.random()

    @staticmethod
    def colour(hue: float, saturation: float, value: float) -> Colour:
        red, green, blue = colorsys.hsv_to_rgb(hue / 360 % 1, saturation, value)
        return round(255 * red), round(255 * green), round(255 * blue)

    def place(self, points: np.ndarray) -> list[float]:
        return (points * self.unit + self.origin).view(float).tolist()

    def fill(self, outline: np.ndarray, colour: Colour) -> None:
        self.draw.polygon(self.place(outline), colour)

    def line(self, points: np.ndarray, width: float, colour: Colour) -> None:
        self.draw.line(self.place(points), colour, max(1, round(width * self.unit)))

    def spot(self, centre: complex, radius: float, colour: Colour, stretch: float = 1) -> None:
        corner = complex(radius, radius * stretch)
        self.draw.ellipse(self.place(np.array([centre - corner, centre + corner])), colour)

    def wing(self, controls: tuple[complex, ...], turn: float, size: float) -> "Wing":
        jitter = [complex(self.between(-0.06, 0.06), self.between(-0.06, 0.06)) * bool(point) for point in controls]
        outline = (spline_weights(len(controls)) * np.add(controls, jitter)).sum(axis=1) * np.exp(1j * turn)
        return Wing(self, outline * size * min(1.08, 0.97 / outline.real.max(), 0.92 / abs(outline.imag).max()))

    def body(self) -> None:
        tip = complex(self.between(0.14, 0.30), -self.between(0.58, 0.72))
        self.line(np.array([-0.2j, tip.real * 0.35 + tip.imag * 0.72j, tip]), 0.018, self.ink)
        self.spot(tip, 0.024, self.ink)
        self.spot(0.22j, 0.052, self.ink, stretch=self.between(4.8, 6.2))
        self.spot(-0.04j, 0.072, self.ink, stretch=2.2)
        self.spot(-0.22j, 0.058, self.ink)


class Wing:
    def __init__(self, painter: Painter, outline: np.ndarray) -> None:
        self.painter, self.outline = painter, outline

    def at(self, along: float, out: float = 1) -> complex:
        """`along` goes from 0 to 1 over the outer edge, and `out` from the root to that edge."""
        return complex(self.outline[round((0.29 + 0.43 * along) * (len(self.outline) - 1))]) * out

    def ground(self, border: Colour, inner: Colour, outer: Colour, reach: float) -> None:
        """A border, and inside it a colour that shades from the root outwards."""
        self.painter.fill(self.outline, border)
        root = self.outline.mean() * 0.10
        for step in range(7):
            share = step / 6
            red, green, blue = (round(a + (b - a) * share) for a, b in zip(outer, inner, strict=True))
            self.painter.fill(root + self.outline * (reach - 0.06) * (1 - 0.68 * share), (red, green, blue))

    def veins(self, count: int, width: float, colour: Colour) -> None:
        for index in range(count):
            along = (index + 0.5) / count
            fork = self.at(0.25 + along / 2, 0.38)
            self.painter.line(np.array([0, fork, self.at(along, 0.94)]), width, colour)

    def beads(self, count: int, out: float, radius: float, colour: Colour) -> None:
        for index in range(count):
            self.painter.spot(self.at((index + 0.5) / count, out), radius, colour)

    def eye(self, along: float, out: float, radius: float, *rings: Colour) -> None:
        for index, colour in enumerate(rings):
            self.painter.spot(self.at(along, out), radius * (1 - index / len(rings)), colour)

    def tail(self, length: float, width: float, colour: Colour) -> None:
        base = self.at(0.72, 0.9)
        tip = complex(base.real + self.painter.between(0.02, 0.14), min(0.90, base.imag + length))
        self.painter.line(np.array([base, tip]), width, colour)
        self.painter.spot(tip, width * 0.62, colour)


def monarch(p: Painter, wings: tuple[Wing, Wing]) -> str:
    hue, reach = p.between(17, 32), p.between(0.78, 0.86)
    for wing in wings:
        wing.ground(p.ink, p.colour(hue - 9, 0.96, 0.90), p.colour(hue + 8, 0.90, 1), reach)
        wing.veins(4, 0.022, p.ink)
        wing.beads(6, (reach + 1) / 2, 0.026, CREAM)
    return "orange"


def morpho(p: Painter, wings: tuple[Wing, Wing]) -> str:
    hue, reach = p.between(192, 216), p.between(0.80, 0.93)
    for wing in wings:
        wing.ground(p.ink, p.colour(hue + 24, 0.92, 0.66), p.colour(hue - 8, 0.78, 1), reach)
        wing.veins(5, 0.010, p.colour(hue + 16, 0.9, 0.66))
    wings[1].beads(4, (reach + 1) / 2, 0.018, CREAM)
    return "blue"


def swallowtail(p: Painter, wings: tuple[Wing, Wing]) -> str:
    hind, fore = wings
    hue, reach = p.between(45, 56), p.between(0.76, 0.84)
    yellow = p.colour(hue, p.between(0.65, 0.88), 1)
    hind.tail(p.between(0.26, 0.40), 0.075, p.ink)
    hind.ground(p.ink, p.colour(hue - 6, 0.9, 0.96), yellow, reach)
    hind.beads(4, (reach + 0.96) / 2, 0.040, p.colour(p.between(200, 222), 0.72, 0.96))
    hind.eye(0.98, 0.74, 0.07, p.ink, p.colour(10, 0.9, 0.96), p.colour(10, 0.9, 0.96))
    fore.ground(p.ink, p.colour(hue - 6, 0.9, 0.96), yellow, reach)
    fore.beads(5, (reach + 1) / 2, 0.026, yellow)
    for step, length in ((10, 0.30), (14, 0.26), (18, 0.18)):
        top = fore.outline[step]
        p.fill(top + np.array([-0.035 + 0.045j, 0.045 - 0.01j, 0.03 + length * 1j]), p.ink)
    return "yellow"


def peacock(p: Painter, wings: tuple[Wing, Wing]) -> str:
    hue, radius = p.between(-12, 6), p.between(0.14, 0.18)
    iris, halo = p.colour(p.between(195, 235), 0.66, 1), p.colour(p.between(42, 52), p.between(0.25, 0.7), 1)
    for wing, along in zip(wings, (0.45, 0.25), strict=True):
        wing.ground(p.colour(hue + 10, 0.62, 0.27), p.colour(hue - 5, 0.92, 0.50), p.colour(hue + 4, 0.88, 0.92), 0.92)
        wing.eye(along, 0.69, radius, halo, p.ink, iris, iris)
    return "red"


def luna(p: Painter, wings: tuple[Wing, Wing]) -> str:
    hue = p.between(105, 160)
    edge = p.colour(hue + 14, 0.88, p.between(0.34, 0.48))
    wings[0].tail(p.between(0.3, 0.45), 0.10, edge)
    for wing in wings:
        wing.ground(edge, p.colour(hue - 42, 0.58, 0.96), p.colour(hue, 0.72, 0.76), 0.92)
        wing.veins(4, 0.010, p.colour(hue, 0.78, 0.60))
        wing.eye(0.42, 0.58, p.between(0.07, 0.10), edge, CREAM, p.colour(40, 0.85, 1))
    return "green"


def emperor(p: Painter, wings: tuple[Wing, Wing]) -> str | None:
    hue, band = p.between(266, 304), p.between(0.56, 0.70)
    for wing in wings:
        wing.ground(p.colour(hue - 8, 0.78, 0.24), p.colour(hue - 18, 0.86, 0.46), p.colour(hue + 8, 0.62, 0.92), 0.88)
        wing.beads(5, band, 0.048, CREAM)
    wings[0].eye(0.72, 0.83, 0.06, p.colour(32, 0.88, 1), p.ink)
    return "purple" if hue < PINK_HUE else None


# Each paints the wings, and returns the word for their main colour.
SPECIES: tuple[Callable[[Painter, tuple[Wing, Wing]], str | None], ...] = (
    emperor,
    luna,
    monarch,
    morpho,
    peacock,
    swallowtail,
)


class Build(NamedTuple):
    """Lengths from the picture's centre, where 1 reaches its edge."""

    rise: float
    """Of the forewings' tips."""
    hindwing: float
    """The mean of its reach outwards and downwards, without a tail."""
    span: float
    """Of the wider wing, so also the wingspan as a share of the picture's side."""

    @property
    def nearest_shape(self) -> str:
        return "tall" if self.rise > TALL_RISE else "broad" if self.hindwing > BROAD_HINDWING else "short"

    @property
    def shape(self) -> str | None:
        is_between = abs(self.rise - TALL_RISE) < RISE_MARGIN or (
            self.rise < TALL_RISE and abs(self.hindwing - BROAD_HINDWING) < HINDWING_MARGIN
        )
        return None if is_between else self.nearest_shape


def caption(phrasing: tuple[str, ...], colour: str | None, shape: str | None) -> str:
    parts = (part for part in phrasing if (colour or "{colour}" not in part) and (shape or "{shape}" not in part))
    return "".join(parts).format(colour=colour, shape=shape).replace("a orange", "an orange")


class Butterfly(NamedTuple):
    picture: Image.Image
    colour: str | None
    build: Build
    phrasing: tuple[str, ...]

    @property
    def cells(self) -> dict[str, str]:
        cells = {
            "colour": self.colour,
            "shape": self.build.shape,
            "size": f"{self.build.span:.2f}",
            "caption": caption(self.phrasing, self.colour, self.build.shape),
        }
        return {name: cell for name, cell in cells.items() if cell}


def draw(index: int, side: int, background: str | None) -> Butterfly:
    """In a square, clear where there is no background. Drawing is not antialiased, so ask for a large one."""
    painter = Painter(side, index, background)
    hind = painter.wing(HINDWING, painter.between(-0.10, 0.06), painter.between(0.84, 1.06))
    fore = painter.wing(FOREWING, painter.between(-0.16, 0.10), painter.between(0.94, 1.0))
    colour = SPECIES[index % len(SPECIES)](painter, (hind, fore))
    painter.body()
    whole = Image.new(painter.image.mode, (side, side))
    whole.paste(painter.image, (side // 2, 0))
    whole.paste(ImageOps.mirror(painter.image))
    upper, lower = (wing.outline * painter.unit / (side / 2) for wing in (fore, hind))
    build = Build(-upper.imag.min(), (lower.real.max() + lower.imag.max()) / 2, max(upper.real.max(), lower.real.max()))
    return Butterfly(whole, colour, build, PHRASINGS[index // len(SPECIES) % len(PHRASINGS)])


def framed(index: int, framing: Framing) -> tuple[np.ndarray, Butterfly]:
    side = 2 * max(64, 3 * max(framing.height, framing.width) // 2)
    butterfly = draw(index, side, None if framing.channels == 4 else framing.background)
    return framing.finish(framing.resize(butterfly.picture, (side, side))), butterfly


def butterflies(framing: Framing, with_labels: bool) -> Source:
    if framing.fit == "crop":
        framing = replace(framing, fit="pad")  # cropping would cut the wings off

    def entries() -> Iterator[Prepared]:
        for index in range(COUNT):
            species = SPECIES[index % len(SPECIES)].__name__
            pixels, butterfly = framed(index, framing)
            name, label = f"{species}/{index:04d}.png", species if with_labels else None
            yield Prepared(name, label, content_id(b"butterfly %d" % index), Decoded.of(pixels), butterfly.cells)

    return Source(STAMP, lambda: Contents(COUNT, entries(), [], framing))
