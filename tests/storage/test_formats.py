"""What earlier versions stored must open, resume and sample as it did. The files in formats/ are never made again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainer
from tests.support.runs import imago, losses, saved_steps, status
from trainer.storage import FORMAT
from trainer.storage.run_folder import RunFolder

STORED = Path(__file__).with_name("formats")
every_format = pytest.mark.parametrize(
    "stored", [STORED / str(number) for number in range(1, FORMAT + 1)], ids=lambda path: path.name
)


def assert_samples(source, expected, **told):
    samples = np.concatenate(trainer.load(source, precision="fp32").pixels(range(4), seed=0, **told), axis=1)
    assert np.abs(samples.astype(int) - np.asarray(Image.open(expected))).max() <= 2


@every_format
@pytest.mark.parametrize("network", ["unet", "blog", "dit", "diffusers"])
def test_an_export_gives_its_samples(stored, network):
    assert_samples(stored / "exports" / network, stored / "expected" / f"{network}.png")


def test_an_export_of_five_float_channels_gives_its_samples_in_their_units():
    samples = trainer.load(STORED / "5/exports/bands", precision="fp32").pixels(range(2), seed=0)
    expected = np.load(STORED / "5/expected/bands.npy")
    assert (np.abs(samples - expected) < 0.01 * expected.std(axis=(0, 1, 2))).all()


@every_format
def test_a_checkpoint_gives_its_samples(stored):
    assert_samples(stored / "run/checkpoints/step_00000004", stored / "expected/checkpoint.png")


@every_format
def test_a_run_resumes_to_the_end_that_it_had(stored, tmp_path):
    """Two ranks trained it to step 8, and its last checkpoint was removed."""
    run = shutil.copytree(stored / "run", tmp_path / "run")
    imago("train", "--out", run, "--data", stored / "images.zip")
    assert (status(run)["state"], saved_steps(run)) == ("finished", [4, 8])
    assert losses(run) == pytest.approx(losses(stored / "run"), rel=1e-3)
    assert_samples(run, stored / "expected/unet.png")


@every_format
def test_a_config_repeats_its_run(stored, tmp_path):
    imago("train", "--config", stored / "run/config.yaml", "--data", stored / "images.zip", "--out", tmp_path)
    assert losses(tmp_path) == pytest.approx(losses(stored / "run"), rel=1e-3)
    ours, theirs = (RunFolder(run).read_config().updated({"data": None}) for run in (tmp_path, stored / "run"))
    assert ours == theirs


def test_a_run_with_pairs_attributes_and_text_resumes_and_its_export_gives_its_samples(tmp_path):
    stored = STORED / "6/steered"
    run, encoder = shutil.copytree(stored / "run", tmp_path / "run"), stored / "export/text_encoder"
    places = "--data", stored / "photos.zip", "--condition.image", stored / "negatives.zip"
    imago("train", "--out", run, *places, "--condition.encoder", encoder)
    assert losses(run) == pytest.approx(losses(stored / "run"), rel=1e-3)
    told = {"input": stored / "input.png", "prompt": "a red disc", "attributes": {"weight": 3}}
    for source in (run, stored / "export"):
        assert_samples(source, stored / "expected.png", **told)
