"""Whether attributes and prompts give the asked colour and shape, also in combinations that training left out.

python -m benchmarks.steering data DIR
imago train --data DIR --size 32 --condition.columns colour,shape    # or --condition.text caption
python -m benchmarks.steering score MODEL [--count 16] [--sheet steering.png]
"""

import argparse
import csv
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageFilter

import trainer
from trainer.data.framing import Framing
from trainer.data.sheets import sheet
from trainer.data.sources.butterflies import COUNT, PHRASINGS, Build, Butterfly, caption, framed

if TYPE_CHECKING:
    from trainer.sampling.pipeline import Pipeline

FRAMING = Framing(32, 32, fit="pad")
COLOURS, SHAPES = ("red", "orange", "yellow", "green", "blue", "purple"), ("tall", "short", "broad")
COMBINATIONS = list(product(COLOURS, SHAPES))
LEFT_OUT = {("red", "tall"), ("green", "short"), ("blue", "broad")}
NEW_PHRASING = ("show me an insect with {shape}, {colour} wings",)
# The judge's butterflies come after those of the built-in set.
FITTING, CHECKING = range(COUNT, COUNT + 2400), range(COUNT + 2400, COUNT + 3600)
HUES, SHOWN = 36, 8
Ask = Callable[[str, str], dict]
"""From a colour and a shape to the keywords that ask a model for them."""


def write_data(folder: Path) -> None:
    folder.mkdir(parents=True)
    with (folder / "metadata.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, ["file_name", "colour", "shape", "size", "caption"])
        table.writeheader()
        for index in range(COUNT):
            pixels, butterfly = framed(index, FRAMING)
            # Also those too near a border to have a word, since the judge would give them one.
            if (butterfly.colour, butterfly.build.nearest_shape) not in LEFT_OUT:
                Image.fromarray(pixels).save(folder / (name := f"{index:04d}.png"))
                table.writerow({"file_name": name, **butterfly.cells})


def spoilt(pixels: np.ndarray, blur: float, noise: float, random: np.random.Generator) -> np.ndarray:
    blurred = np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(blur)))
    return (blurred + random.normal(0, noise, pixels.shape)).round().clip(0, 255).astype(np.uint8)


def hue_shares(pixels: np.ndarray) -> np.ndarray:
    hue, saturation, value = np.asarray(Image.fromarray(pixels).convert("HSV"), int).reshape(-1, 3).T
    amounts = np.bincount(hue * HUES // 256, saturation * value, HUES)
    return amounts / max(1, amounts.sum())


def silhouette(pixels: np.ndarray) -> np.ndarray:
    """Every wing is dark in some channel, so this hardly depends on its colour. The two halves are averaged."""
    ink = ((255 - pixels.min(axis=-1)) / 160).clip(0, 1)
    return (ink + ink[:, ::-1])[:, : ink.shape[1] // 2].ravel() / 2


def ridge(
    features: Callable[[np.ndarray], np.ndarray], pictures: Iterable[np.ndarray], targets: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """A linear fit, as a function of one picture."""
    inputs = np.stack([features(pixels) for pixels in pictures])
    centre, offset = inputs.mean(axis=0), targets.mean(axis=0)
    inputs -= centre
    weights = np.linalg.solve(inputs.T @ inputs + np.eye(len(centre)), inputs.T @ (targets - offset))
    return lambda pixels: (features(pixels) - centre) @ weights + offset


def drawn(indices: range) -> list[tuple[np.ndarray, Butterfly]]:
    """Those whose colour has a word."""
    return [(pixels, each) for pixels, each in (framed(index, FRAMING) for index in indices) if each.colour]


class Judge:
    """Reads the colour from the hues, and the shape from the silhouette. It always gives the nearest word."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        clean, butterflies = zip(*drawn(FITTING), strict=True)
        pictures = [spoilt(pixels, random.uniform(0, 1), random.uniform(0, 12), random) for pixels in clean]
        colours = np.array([[each.colour == colour for colour in COLOURS] for each in butterflies])
        self.colour_votes = ridge(hue_shares, pictures, colours)
        self.build = ridge(silhouette, pictures, np.array([each.build for each in butterflies]))

    def agrees(self, pixels: np.ndarray, colour: str | None, shape: str | None) -> tuple[bool, bool, bool]:
        """On the colour, the shape and both."""
        has_colour = COLOURS[self.colour_votes(pixels).argmax()] == colour
        has_shape = Build(*self.build(pixels)).nearest_shape == shape
        return has_colour, has_shape, has_colour and has_shape


def report(title: str, verdicts: list[tuple[bool, bool, bool]]) -> None:
    print(f"{title:<40}{len(verdicts):>8}" + "".join(f"{share:>8.1%}" for share in np.mean(verdicts, axis=0)))


def check(judge: Judge) -> None:
    random = np.random.default_rng(1)
    real = [(pixels, each.colour, each.build.shape) for pixels, each in drawn(CHECKING) if each.build.shape]
    for title, blur, noise in (("real", 0, 0), ("blurred", 0.7, 0), ("blurred and noisy", 0.7, 8)):
        verdicts = [judge.agrees(spoilt(pixels, blur, noise, random), *words) for pixels, *words in real]
        report(f"the judge: {title}", verdicts)


def ways_to_ask(model: "Pipeline") -> dict[str, Ask]:
    ways: dict[str, Ask] = {}
    if model.config.condition.columns:
        ways["attributes"] = lambda colour, shape: {"attributes": {"colour": colour, "shape": shape}}
    if model.config.condition.text:
        ways["prompt"] = lambda colour, shape: {"prompt": caption(PHRASINGS[0], colour, shape)}
        ways["new phrasing"] = lambda colour, shape: {"prompt": caption(NEW_PHRASING, colour, shape)}
    return ways


def score(model: "Pipeline", count: int, out: Path) -> None:
    if not (ways := ways_to_ask(model)) or (*model.config.image_size, model.config.channels) != FRAMING.shape:
        raise SystemExit("The model must be of 32×32 colour images, with --condition.columns or --condition.text.")
    judge = Judge()
    print(f"{'':<40}{'images':>8}{'colour':>8}{'shape':>8}{'both':>8}")
    check(judge)
    samples = {}
    for way, ask in ways.items():
        # Each combination has its own noise, so that the samples are independent.
        for place, words in enumerate(COMBINATIONS):
            samples[way, words] = model.pixels(range(place * count, (place + 1) * count), seed=0, **ask(*words))
        groups = {"in training": [words for words in COMBINATIONS if words not in LEFT_OUT], "left out": LEFT_OUT}
        for title, group in (groups | {f"left out: {' '.join(words)}": [words] for words in sorted(LEFT_OUT)}).items():
            report(f"{way}, {title}", [judge.agrees(each, *words) for words in group for each in samples[way, words]])

    shown, pictures, captions = min(count, SHOWN), [], []
    for words, way in product(COMBINATIONS, ways):
        pictures.append(samples[way, words][:shown])
        captions += [f"{' '.join(words)}{' (left out)' * (words in LEFT_OUT)}, by {way}", *[""] * (shown - 1)]
    sheet(np.concatenate(pictures), shown * len(ways), captions).save(out)
    print(f"Saved {out}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("data").add_argument("folder", type=Path, help="A new folder")
    scoring = commands.add_parser("score")
    scoring.add_argument("model", help="A run or an export, trained on the folder that `data` writes")
    scoring.add_argument("--count", type=int, default=16, help="Samples of each combination")
    scoring.add_argument("--sheet", type=Path, default=Path("steering.png"))
    arguments = parser.parse_args()
    if arguments.command == "score":
        score(trainer.load(arguments.model), arguments.count, arguments.sheet)
    elif arguments.folder.exists():
        parser.error(f"{arguments.folder} exists already")
    else:
        write_data(arguments.folder)


if __name__ == "__main__":
    main()
