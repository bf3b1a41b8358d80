"""How many altered training images the search for copies finds, and how many other real images it flags.

python -m benchmarks.detection --data FOLDER [--size 32] [--images 20 600]
"""

import argparse

import numpy as np
from PIL import Image, ImageEnhance

from benchmarks import contenders
from benchmarks.judge import read
from trainer.evaluation.copies import CopySearch

OTHERS, ALTERED, NOISE = 200, 100, 4


def warped(image: Image.Image, zoom: float = 1, shifts: tuple[float, float] = (0, 0)) -> Image.Image:
    """The space that is left takes the colour of the edge."""
    side = image.width
    padded = Image.fromarray(np.pad(np.asarray(image), ((side, side), (side, side), (0, 0)), "edge"))
    right, down = (side * (1 + (1 - zoom) / 2 + shift) for shift in shifts)
    return padded.transform(image.size, Image.AFFINE, (zoom, 0, right, 0, zoom, down), Image.BICUBIC)


def shifted(image: Image.Image, random: np.random.Generator) -> Image.Image:
    return warped(image, shifts=tuple(random.uniform(-0.1, 0.1, 2)))


def zoomed(image: Image.Image, random: np.random.Generator) -> Image.Image:
    return warped(image, zoom=random.choice([0.87, 0.93, 1.07, 1.12]))


def recoloured(image: Image.Image, random: np.random.Generator) -> Image.Image:
    values = np.array(image.convert("HSV"))
    values[..., 0] += np.uint8(random.integers(256))
    turned = Image.frombytes("HSV", image.size, values.tobytes()).convert("RGB")
    return ImageEnhance.Brightness(turned).enhance(random.uniform(0.7, 1))


CHANGES = {
    "as it is": [],
    "shifted": [shifted],
    "zoomed": [zoomed],
    "recoloured": [recoloured],
    "all three": [shifted, zoomed, recoloured],
}


def altered(pixels: np.ndarray, changes: list, random: np.random.Generator) -> np.ndarray:
    image = Image.fromarray(pixels)
    for change in changes:
        image = change(image, random)
    return (np.asarray(image) + random.normal(0, NOISE, pixels.shape)).clip(0, 255).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=contenders.path, required=True)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--images", type=int, nargs="+", default=[20, 600], help="sizes of the training set")
    arguments = parser.parse_args()
    random, real = np.random.default_rng(0), read(arguments.data, (arguments.size, arguments.size))
    order = random.permutation(len(real))
    for count in arguments.images:
        training, others = real.subset(order[OTHERS:][:count]), real.subset(order[:OTHERS])
        search, figures = CopySearch(training, training.subset(np.arange(0))), {}
        for name, changes in CHANGES.items():
            originals = training.gather(random.integers(len(training), size=ALTERED)).numpy()
            figures[name] = search.find(np.stack([altered(image, changes, random) for image in originals])).rate
        figures["other real images"] = search.find(others.gather().numpy()).rate
        print(f"{len(training):,} images:", contenders.shown(figures), flush=True)


if __name__ == "__main__":
    main()
