"""`imago sample` with models that take an image, attributes or text."""

import csv

import numpy as np
import pytest
from PIL import Image

import trainer
from tests.support.autoencoders import write_autoencoder
from tests.support.images import read_images
from tests.support.runs import imago, refusal, train
from trainer.config.dataset import DatasetConfig
from trainer.data.prepare import prepare
from trainer.data.sources.own_output import SAMPLE_TABLE
from trainer.sampling.files import write_metadata

BRIEFLY = "--steps", 1, "--eval.count", 0, "--preview.final", 0


def waves(height, width):
    rows, columns = np.mgrid[:height, :width]
    return (128 + 90 * np.sin(np.dstack([rows / 3, columns / 4, (rows + columns) / 5]))).astype(np.uint8)


def apart(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second))


def test_an_upscaler_takes_any_size(shapes, tmp_path):
    run = train(shapes, tmp_path / "run", *BRIEFLY, "--size", 16, "--condition.upscale", 2)
    model, images = trainer.load(run), [Image.fromarray(waves(*size)) for size in ((1, 1), (3, 21), (8, 8), (29, 35))]
    samples = model.sample(input=images)
    for image, sample in zip(images, samples, strict=True):
        assert sample.size == (2 * image.width, 2 * image.height)
    error = apart(samples[-1].resize(images[-1].size, Image.Resampling.BICUBIC), images[-1])
    assert max(error.mean(axis=(0, 2)).max(), error.mean(axis=(1, 2)).max()) < 8
    assert apart(model.pixels([3], input=images, batch=5)[0], samples[-1]).max() <= 1
    assert samples.grid().height == 58
    with pytest.raises(trainer.UserError, match="differ in size"):
        model.pixels(range(2), input=images)
    images[0].save(file := tmp_path / "dot.png")
    assert "needs --input" in refusal("sample", run, "--out", tmp_path / "out")
    assert "takes no --mask" in refusal("sample", run, "--input", file, "--mask", file, "--out", tmp_path / "out")


@pytest.mark.parametrize(("fit", "size"), [("crop", (8, 8)), ("patches", (16, 16))])
def test_pairs_are_read_in_their_own_units(shapes, tmp_path, fit, size):
    files = sorted(shapes.glob("*/*.png"), key=lambda file: file.name)
    (tmp_path / "dark").mkdir()
    for file in files:
        darkness = 1000 + 100 * (255 - np.asarray(Image.open(file).convert("L"), np.uint16))
        Image.fromarray(darkness).save(tmp_path / "dark" / file.name)
    more = "--condition.image", tmp_path / "dark", "--dataset.fit", fit, "--dataset.channels", 1
    run = train(shapes, tmp_path / "run", *BRIEFLY, *more)
    imago("sample", run, "--input", tmp_path / "dark", "--out", tmp_path / "out")
    truths = [Image.open(file).convert("L").resize(size, Image.Resampling.LANCZOS) for file in files]
    assert apart(read_images(tmp_path / "out"), np.stack(truths)).mean() < 4
    assert "it has 3 channels of uint8" in refusal("sample", run, "--input", files[0], "--out", tmp_path / "other")


@pytest.mark.parametrize("more", ["--dataset.fit patches", "--dataset.fit pad --model.autoencoder vae"])
def test_an_inpainting_model_fills_an_input_of_any_size(shapes, tmp_path, monkeypatch, more):
    monkeypatch.chdir(tmp_path)
    write_autoencoder(tmp_path / "vae")
    model = trainer.load(train(shapes, tmp_path / "run", *BRIEFLY, "--condition.inpaint", "on", *more.split()))
    image, mask = waves(13, 27), np.zeros((13, 27), bool)
    mask[3:9, 20:] = True
    first, second = model.pixels(range(2), input=image, mask=mask)
    assert np.array_equal(first[~mask], image[~mask]) and apart(first, second)[mask].mean() > 1
    with pytest.raises(trainer.UserError, match="needs --mask"):
        model.sample(input=image)


@pytest.fixture(scope="module")
def told(described, encoder, tmp_path_factory):
    more = "--condition.columns", "Colour,weight", "--condition.text", "caption", "--condition.encoder", encoder
    return train(described / "photos", tmp_path_factory.mktemp("told") / "run", *more, "--eval.count", 0)


def test_the_table_says_what_each_sample_was_told(told, tmp_path):
    prompts, model = ['=a "red", disc', "a blue square"], trainer.load(told)
    asked = "--prompt", prompts[0], "--prompt", prompts[1], "--set", "Colour=blue", "--set", "Colour=red"
    imago("sample", told, *asked, "--count", 4, "--guidance", 300, "--out", tmp_path)
    written = prepare(str(tmp_path), (8, 8), DatasetConfig())
    assert written.column("caption") == prompts * 2 and written.column("Colour") == ["blue", "red"] * 2
    assert [float(weight) > 50 for weight in written.column("weight")] == [False, True] * 2
    rows = list(csv.DictReader((tmp_path / "metadata.csv").read_text().splitlines()))
    assert rows[0]["caption"].startswith("\t=")
    attributes = {name: rows[3][name] for name in ("Colour", "weight")}
    assert (
        apart(model.pixels([3], prompt=prompts[1], attributes=attributes, guidance=300), written.pixels[3]).max() <= 1
    )
    assert apart(model.pixels([3], prompt=prompts[0], attributes=attributes, guidance=300), written.pixels[3]).max() > 1
    assert "no value 'green'" in refusal("sample", told, *asked, "--set", "Colour=green", "--count", 1)


def test_an_input_is_told_no_attributes_unless_some_are_set(told, described, tmp_path):
    imago("sample", told, "--input", next(described.glob("photos/disc/*.png")), "--out", tmp_path)
    assert (tmp_path / "metadata.csv").read_text().endswith(".png,,,\n")


def test_a_walk_goes_through_the_numbers_between_and_from_prompt_to_prompt(told):
    model, fixed = trainer.load(told), {"guidance": 300}
    lightest, _, third = model.config.condition.attributes["weight"][:3]
    frames = model.interpolate(attributes={"Colour": "blue", "weight": [lightest, third]}, frames=2, **fixed)
    for frame, weight in zip(frames, model.config.condition.attributes["weight"][:3], strict=False):
        assert apart(frame, model.pixels([0], attributes={"Colour": "blue", "weight": weight}, **fixed)).max() <= 1
    prompts = ["a small red disc", "square"]
    frames = model.interpolate(prompt=prompts, frames=4, **fixed).array()
    assert apart(frames[4], model.pixels([0], prompt=prompts[1], **fixed)).max() <= 1
    assert (np.diff(apart(frames[:5], frames[0]).mean(axis=(1, 2, 3))) > 0).all()


def test_a_models_column_keeps_a_name_that_is_also_ours(tmp_path):
    write_metadata(tmp_path, {"file_name": ["00000.png"], "seed": [0], "index": [0]}, {"seed": ["poppy"]})
    table = (tmp_path / "metadata.csv").read_bytes()
    assert table.split() == [b"file_name,sample_seed,index,seed", b"00000.png,0,0,poppy"] and SAMPLE_TABLE.match(table)
