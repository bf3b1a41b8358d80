"""How well a model edits. All figures are in levels of 255.

python -m benchmarks.editing strength|mask MODEL --input IMAGES
python -m benchmarks.editing walk|tile MODEL
python -m benchmarks.editing upscale MODEL --input IMAGES [--side 128]
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import trainer
from trainer.diffusion.windows import starts


def rms(differences):
    return float(np.sqrt(np.square(differences).mean()))


def jumps(images):
    """For each column and row of square images, the mean difference from the one before. The first is the seam."""
    across, down = (np.abs(images - np.roll(images, 1, axis)).mean(axis=(0, 3 - axis, 3)) for axis in (2, 1))
    return (across + down) / 2


def strength(model, indices, options):
    inputs, *others = (model.pixels(indices, input=options.input, strength=each / 4).astype(float) for each in range(5))
    print("RMS distance at strength 0.25, 0.5, 0.75 and 1:", *(f"{rms(each - inputs):.1f}" for each in others))


def mask(model, indices, options):
    inputs = model.pixels(indices, input=options.input, strength=0)
    holes = np.zeros(inputs.shape[1:3], bool)
    holes[:, holes.shape[1] // 2 :] = True
    filled, blind = (model.pixels(indices, **edit).astype(float) for edit in ({"input": inputs, "mask": holes}, {}))
    print(f"Values changed in the left half: {(filled != inputs)[:, ~holes].sum()}")
    print(f"RMS error in the right half: {rms((filled - inputs)[:, holes]):.1f}")
    print(f"The same for samples that saw no input: {rms((blind - inputs)[:, holes]):.1f}")


def walk(model, indices, options):
    frames = model.interpolate(4, frames=24).array().astype(float)
    steps, legs = (np.abs(each - np.roll(each, 1, 0)).mean(axis=(1, 2, 3)) for each in (frames, frames[::24]))
    print(f"From frame to frame: mean {steps.mean():.1f}, most {steps.max():.1f}. From stop to stop: {legs.mean():.1f}")


def tile(model, indices, options):
    for is_tiled in (False, True):
        seam, *inside = jumps(model.pixels(indices, tile=is_tiled).astype(float))
        print(f"tile={is_tiled}: {seam:.1f} across the seam, {np.mean(inside):.1f} inside")


def upscale(model, indices, options):
    """Borders are compared with the lines one input pixel away, which show much the same things."""
    factor, window, side = model.config.condition.upscale, model.config.image_size[0], options.side
    files = sorted(options.input.iterdir())[: len(indices)]
    truths = [ImageOps.fit(Image.open(file).convert("RGB"), (side, side)) for file in files]
    errors = model.pixels(indices, input=[each.resize((side // factor,) * 2) for each in truths]) - np.float32(truths)
    borders = np.setdiff1d(np.add.outer(starts(side, window, factor, wraps=False), [0, window]), [0, side])
    beside = np.add.outer(borders, [-factor, factor])
    sizes = (np.abs(errors).mean(axis=(0, 1, 3)) + np.abs(errors).mean(axis=(0, 2, 3))) / 2
    for name, profile in (("Error", sizes), ("Jump in the error", jumps(errors))):
        print(f"{name}: {profile[borders].mean():.1f} at the windows' borders, {profile[beside].mean():.1f} beside")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (strength, mask, walk, tile, upscale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model")
    parser.add_argument("--input", type=Path, help="A folder of images that the model has not seen")
    parser.add_argument("--count", type=int, default=32)
    parser.add_argument("--side", type=int, default=128, help="Of the upscaled images")
    arguments = parser.parse_args()
    measures[arguments.measure](trainer.load(arguments.model), range(arguments.count), arguments)
