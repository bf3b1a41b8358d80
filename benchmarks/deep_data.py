"""Whether samples of scientific data have its statistics, and whether copied crops are found. Both sets are synthetic.

python benchmarks/deep_data.py FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter, grey_dilation

import trainer
from trainer.data.ranges import Levels
from trainer.evaluation.copies import CopySearch
from trainer.ranks import Ranks
from trainer.run.run_data import RunData
from trainer.sampling.pipeline import Pipeline

SIDE, SCENE_SIDE, CELLS, SAMPLES = 32, 2000, 9000, 256
PIXELS = (0, 1, 2)
random = np.random.default_rng(0)


def weather(count: int) -> np.ndarray:
    """Pressure, the two winds that follow from it, temperature, and a skewed trace gas."""

    def field(scale: float) -> np.ndarray:
        values = gaussian_filter(random.standard_normal((count, SIDE, SIDE)), (0, scale, scale), mode="wrap")
        return values / values.std()

    stream, heat = field(3.5), field(2.5)
    east, north = np.roll(stream, -1, 1) - np.roll(stream, 1, 1), np.roll(stream, 1, 2) - np.roll(stream, -1, 2)
    temperature, gas = 285 + 5 * (0.6 * stream + 0.8 * heat), 2e-4 * np.exp(0.6 * heat)
    return np.stack([101300 + 900 * stream, 25 * east, 25 * north, temperature, gas], -1).astype(np.float32)


def micrograph() -> np.ndarray:
    """Bright cells with shot noise, in 12 bits."""
    centres, (y, x) = np.zeros((SCENE_SIDE, SCENE_SIDE), np.float32), np.mgrid[-4:5, -4:5]
    brightness = random.uniform(0.4, 1, CELLS)
    centres[random.integers(SCENE_SIDE, size=CELLS), random.integers(SCENE_SIDE, size=CELLS)] = brightness
    cells = gaussian_filter(grey_dilation(centres, footprint=x**2 + y**2 <= 17), 1)
    return (4 * random.poisson((250 + 2800 * cells) / 4)).clip(0, 4095).astype(np.uint16)[..., None]


def compare(model: Pipeline, real: np.ndarray) -> None:
    real, drawn = real.astype(float), model.pixels(range(SAMPLES)).astype(float)

    def roughness(values: np.ndarray) -> np.ndarray:
        return np.median(np.abs(np.diff(values, axis=1)), PIXELS)

    def correlations(values: np.ndarray) -> np.ndarray:
        return np.corrcoef(values.reshape(-1, values.shape[-1]).T)

    print("error of the mean, in standard deviations:", (drawn.mean(PIXELS) - real.mean(PIXELS)) / real.std(PIXELS))
    print("standard deviation, over the real one:", drawn.std(PIXELS) / real.std(PIXELS))
    print("median step between pixels, over the real one:", roughness(drawn) / roughness(real))
    print(f"largest error of a correlation: {np.abs(correlations(drawn) - correlations(real)).max():.3f}")


def count_copies(model: Pipeline, scenes: dict[str, np.ndarray]) -> None:
    data = RunData.chosen(Ranks(), model.config)
    search = CopySearch(data.distinct_train, data.held_out)
    for title, scene in scenes.items():
        corners = random.integers(SCENE_SIDE - SIDE, size=(SAMPLES, 2))
        crops = np.stack([scene[top : top + SIDE, left : left + SIDE] for top, left in corners])
        levels = Levels(crops + random.normal(0, 40, crops.shape), model.config.dataset.range)[:].astype(np.float32)
        print(f"noisy crops of {title} that count as copies: {search.find(levels).rate:.0%}")
    print(f"allowed for: {search.allowance(-1):.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    folder, options = arguments.folder, {"size": SIDE, "steps": arguments.steps, "wandb": {"mode": "disabled"}}
    np.set_printoptions(precision=3, suppress=True)
    (folder / "scenes").mkdir(parents=True, exist_ok=True)
    np.save(folder / "fields.npy", fields := weather(1500))
    scenes = np.stack([micrograph() for _ in range(3)])
    for number, scene in enumerate(scenes):
        tifffile.imwrite(folder / f"scenes/{number}.tif", scene[..., 0])
    compare(trainer.fit(folder / "fields.npy", out=folder / "runs/fields", dataset={"flip": False}, **options), fields)
    model = trainer.fit(folder / "scenes", out=folder / "runs/scenes", dataset={"fit": "patches"}, **options)
    compare(model, scenes)
    count_copies(model, {"a training image": scenes[0], "a new image": micrograph()})


if __name__ == "__main__":
    main()
