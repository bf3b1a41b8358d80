"""Variations, masks, tiles and walks, with models that never learnt them."""

import csv
import shlex

import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image

import trainer
from tests.data.files import encoded, write
from tests.support.autoencoders import write_autoencoder
from tests.support.images import read_images
from tests.support.runs import ROOT, imago, refusal, train
from trainer.config.dataset import DatasetConfig
from trainer.data.prepare import prepare
from trainer.diffusion.samplers import SAMPLERS

STORED = ROOT / "tests/storage/formats"


def speckled(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def corner(height, width):
    mask = np.zeros((height, width), bool)
    mask[: height // 2, -(width // 3) :] = True
    return mask


def apart(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second))


def rows_of(folder):
    return list(csv.DictReader((folder / "metadata.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def model(trained):
    return trainer.load(trained, precision="fp32")


@pytest.fixture(scope="module")
def latent(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent")
    more = "--steps", 1, "--model.autoencoder", write_autoencoder(folder / "vae")
    return trainer.load(train(shapes, folder / "run", *more, network="--model.widths 8"), precision="fp32")


def test_variations_leave_the_input_as_the_strength_grows(model, shapes):
    files = sorted(shapes.glob("*/*.png"))[::4]
    drawn = [model.pixels(range(15), input=files, strength=each, steps=8) for each in (0, 0.2, 0.5, 0.8, 1)]
    assert np.array_equal(drawn[0], prepare(str(shapes), (8, 8), DatasetConfig()).pixels[::4])
    assert (np.diff([apart(each, drawn[0]).mean() for each in drawn]) > 1).all()


@pytest.mark.parametrize("network", ["unet", "blog", "dit", "diffusers"])
def test_the_oldest_models_take_every_edit(network):
    model, image, mask = trainer.load(STORED / "1/exports" / network), speckled(11, 17), corner(11, 17)
    (filled,) = model.pixels([0], input=image, mask=mask, steps=2)
    assert np.array_equal(filled[~mask], image[~mask]) and apart(filled, image)[mask].mean() > 20
    own = model.pixels([1])
    assert apart(model.pixels([0], input=own, strength=0.02), own).mean() < 5
    assert len(model.interpolate(2, frames=2, tile=True, steps=2)) == 4


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_an_edit_is_the_same_at_any_batch(model, sampler):
    masks = [corner(8, 20), corner(8, 20)[:, ::-1], corner(8, 20)]
    asked = {"input": speckled(8, 20), "strength": 0.7, "sampler": sampler, "steps": 3}
    together = model.pixels(range(3), **asked | {"input": [asked["input"]] * 3}, mask=masks)
    assert apart(model.pixels([1], **asked, mask=masks[1], batch=1), together[1]).max() <= 1
    assert apart(together[0], together[2]).mean() > 1


@pytest.mark.parametrize("size", [(8, 8), (5, 7), (37, 21)])
@pytest.mark.parametrize("name", ["model", "latent"])
def test_a_mask_keeps_the_rest_and_forgets_what_it_hid(request, name, size):
    model, image, mask = request.getfixturevalue(name), speckled(*size), corner(*size)
    filled, other = (model.pixels([0], input=each, mask=mask)[0] for each in (image, image * ~mask[..., None]))
    assert np.array_equal(filled[~mask], image[~mask]) and apart(filled, image)[mask].mean() > 20
    assert np.array_equal(filled, other)
    assert np.array_equal(model.pixels([0], input=image, mask=mask, strength=0)[0], image)


def test_measured_values_stay_exactly_even_outside_the_range(tmp_path):
    export, mask = STORED / "5/exports/bands", corner(10, 12)
    values = np.random.default_rng(0).normal(size=(10, 12, 5)).astype(np.float32)
    values[-1, :3, 0] = 0, 1e9, np.nan
    np.save(tmp_path / "field.npy", values)
    write(tmp_path, {"mask.png": encoded(Image.fromarray(mask)), "photo.png": 7})
    given = "--input", tmp_path / "field.npy", "--mask", tmp_path / "mask.png"
    imago("sample", export, *given, "--format", "tiff", "--out", tmp_path / "out")
    filled = tifffile.imread(tmp_path / "out/00000.tiff")
    assert np.array_equal(filled[~mask], values[~mask], equal_nan=True) and (filled != values)[mask].all()
    assert "the model takes 5 channels" in refusal("sample", export, "--input", tmp_path / "photo.png")


def test_files_are_read_as_people_save_them(model, tmp_path):
    image, mask = speckled(8, 12), corner(8, 12)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    palette = Image.fromarray(mask.astype(np.uint8)).convert("P")
    palette.putpalette([0, 0, 0, 128, 0, 0])
    clear = np.dstack([np.full((8, 12, 3), 255), 255 * mask]).astype(np.uint8)
    masks = {
        "turned.png": encoded(Image.fromarray(np.rot90(mask)), exif=exif),
        "palette.png": encoded(palette),
        "ones.png": encoded(Image.fromarray(mask.astype(np.uint8))),
        "deep.png": encoded(Image.fromarray(mask.astype(np.uint16))),
        "clear.png": encoded(Image.fromarray(clear)),
    }
    write(tmp_path, masks | {"image.png": encoded(Image.fromarray(np.rot90(image)), exif=exif)})
    expected = model.pixels([0], input=image, mask=mask)
    for name in masks:
        assert np.array_equal(model.pixels([0], input=tmp_path / "image.png", mask=tmp_path / name), expected), name
    for held in (Image.open(tmp_path / "image.png"), image[None] / 255, torch.tensor(image).permute(2, 0, 1)):
        assert np.array_equal(model.pixels([0], input=held, mask=Image.fromarray(mask)), expected)


def test_a_tile_has_no_seam(tmp_path):
    random = np.random.default_rng(0)
    ramps = 128 + random.normal(size=(64, 1, 1)) * 6 * np.arange(-8, 8) + np.zeros((16, 1))

    def seam(tiles):
        steps = apart(tiles, np.roll(tiles, 1, axis=2)).mean(axis=(0, 1, 3))
        return steps[0] / steps[1:].mean()

    small = {"model": {"widths": [8]}, "eval": {"count": 0}, "preview": {"final": 0}, "wandb": {"mode": "disabled"}}
    model = trainer.fit(ramps.clip(0, 255).astype(np.uint8), size=16, steps=1, out=tmp_path, **small)
    assert seam(model.pixels(range(32), tile=True)) < 2 and seam(model.pixels(range(32))) > 5


def test_a_walk_is_a_smooth_loop_through_the_samples(model, trained, tmp_path):
    frames = model.interpolate(3, seed=2, frames=16, steps=6).array()
    stops = model.pixels(range(3), seed=2, steps=6)
    assert len(frames) == 48 and apart(frames[::16], stops).max() <= 1
    steps = apart(frames, np.roll(frames, 1, axis=0)).mean(axis=(1, 2, 3))
    assert steps.max() < 0.2 * apart(stops, np.roll(stops, 1, axis=0)).mean()

    classes = "--class", "disc", "--class", "square", "--guidance", 30
    imago("sample", trained, *classes, "--frames", 3, "--batch", 2, "--plain", "--interpolate", tmp_path / "walk.png")
    animation = Image.open(tmp_path / "walk.png")
    assert animation.n_frames == 6
    for frame, label in ((0, "disc"), (3, "square")):
        animation.seek(frame)
        assert apart(animation, model.pixels([0], label=label, guidance=30)[0]).max() <= 1


def test_a_folder_gives_a_sample_for_each_input_with_its_own_mask(model, trained, tmp_path):
    images = {"b": speckled(8, 8, 1), "a": speckled(9, 14, 2), "c": speckled(8, 8, 3)}
    masks = {"a": corner(9, 14), "b": corner(8, 8), "c": ~corner(8, 8)}
    write(tmp_path / "in", {f"{name}.png": encoded(Image.fromarray(each)) for name, each in images.items()})
    write(tmp_path / "in/masks", {f"{name}_mask.png": encoded(Image.fromarray(each)) for name, each in masks.items()})
    out, given = tmp_path / "in/out", ("--input", tmp_path / "in", "--mask", tmp_path / "in/masks")
    imago("sample", trained, *given, "--out", out, "--grid", tmp_path / "grid.png")
    assert len(rows_of(out)) == 3
    imago("sample", trained, *given, "--out", out, "--count", 4, "--overwrite")  # its own samples are no inputs
    for row, name in zip(rows_of(out), "abca", strict=True):
        assert (row["input"], row["mask"]) == (f"{name}.png", f"{name}_mask.png") and "label" not in row
        assert np.array_equal(np.asarray(Image.open(out / row["file_name"]))[~masks[name]], images[name][~masks[name]])
    assert prepare(str(out), (8, 8), DatasetConfig()).column("input") == ["a.png", "b.png", "c.png", "a.png"]


def test_an_input_is_told_no_class_unless_one_is_asked_for(model):
    def varied(**more):
        return model.sample(2, input=speckled(8, 8), strength=1, **more)

    assert varied().labels == [None, None] and varied(label="disc").labels == ["disc", "disc"]
    assert apart(varied().array(), model.pixels(range(2), guidance=0)).max() <= 1
    assert apart(varied(label="disc", guidance=30).array(), varied(guidance=30).array()).max() > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input none.png", "the input none.png does not exist"),
        ("--input in/a.png --mask none.png", "the mask none.png does not exist"),
        ("--input broken", "broken/b.png cannot be read"),
        ("--input empty", "holds no images"),
        ("--input in --mask wide.png", "wide.png is 8x9, but the input in/00000.png is 12x12"),
        ("--input in --mask masks", "no mask has the name of 00000.png"),
        ("--input in --mask in", "the same files"),
        ("--mask wide.png", "--mask needs --input"),
        ("--strength 0", "--strength needs --input"),
        ("--input in --strength 1.5", "from 0 to 1"),
        ("--prompt cat", "takes no prompt"),
        ("--set colour=red", "no attribute 'colour'"),
        ("--set colour", "NAME=VALUE"),
        ("--input in --no-copies", "does not go with --no-copies"),
        ("--input in --npz a.npz", "does not go with --npz"),
        ("--tile --trajectory a.gif", "does not go with --trajectory"),
        ("--interpolate a.gif --grid a.png", "does not go with --grid"),
        ("--interpolate a.jpg", "cannot hold an animation"),
        ("--interpolate a.gif --count 1", "2 or more"),
        ("--interpolate a.gif --input in", "one input"),
        ("--frames 3", "is for --interpolate"),
        ("--input in --out in", "is the input folder"),
        ("--input in/00000.png --out in", "would replace the input"),
        ("--input in/a.png --mask in/00000.png --out in", "would replace the input"),
        ("--input in --grid in/a.png", "would replace the input"),
        ("--input in/a.png --mask masks --interpolate masks/a.png", "would replace the input"),
    ],
)
def test_a_bad_request_gets_one_line_and_writes_nothing(trained, tmp_path, monkeypatch, options, message):
    files = {"in/a.png": 1, "in/00000.png": 2, "masks/a.png": 255, "broken/a.png": 1, "broken/b.png": "?"}
    monkeypatch.chdir(write(tmp_path, files | {"empty/a.txt": "", "wide.png": encoded(Image.new("1", (9, 8), 1))}))
    before = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}
    said = refusal("sample", trained, *shlex.split(options), "--overwrite", "--batch", 1)
    assert message in said and "\n" not in said
    assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before


def test_older_samples_that_stay_are_named(trained, tmp_path, capsys):
    imago("sample", trained, "--count", 3, "--out", tmp_path)
    assert "does not list" not in capsys.readouterr().err
    imago("sample", trained, "--count", 1, "--out", tmp_path, "--overwrite")
    assert "does not list: 00001.png, 00002.png" in capsys.readouterr().err and len(read_images(tmp_path)) == 3
