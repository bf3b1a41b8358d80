"""Sharing a model that has conditions."""

import shutil

import pytest
from PIL import Image

from tests.support.runs import imago, refusal, train


@pytest.fixture(scope="module")
def steered(described, encoder, tmp_path_factory):
    text = "--condition.text", "caption", "--condition.encoder", encoder
    more = "--condition.columns", "colour,weight", "--condition.inpaint"
    return train(described / "photos", tmp_path_factory.mktemp("runs") / "steered", *text, *more)


def test_the_card_says_what_the_model_takes_and_does_not_reassure(steered, encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imago("export", steered, "--out", "model")
    card = (tmp_path / "model/README.md").read_text()
    for fact in ("image-to-image", "an image and a mask", "colour | blue, red", "encoder, SHA-256", "1,024 rows"):
        assert fact in card
    assert "Copying was not measured" in card and "near-copies" not in card and "no text prompt" not in card
    assert "samples.png" not in card and not (tmp_path / "model/samples.png").exists()
    assert str(encoder.parent) not in card
    Image.new("RGB", (8, 8)).save("input.png")
    Image.new("L", (8, 8), 255).save("mask.png")
    exec(card.partition("```python")[2].partition("```")[0], {})
    assert Image.open("sample.png").size == (8, 8)


def test_another_models_samples_and_encoder_are_not_mixed_in(steered, trained, tmp_path):
    imago("export", trained, "--out", plain := tmp_path / "plain")
    imago("export", steered, "--out", text := tmp_path / "text")
    before = (plain / "config.json").read_bytes()
    assert "samples.png belongs to another" in refusal("export", steered, "--out", plain, "--overwrite")
    assert "text_encoder belongs to another" in refusal("export", trained, "--out", text, "--overwrite")
    assert (plain / "config.json").read_bytes() == before
    imago("export", steered, "--out", text, "--overwrite")
    shutil.copyfile(text / "text_encoder/model.safetensors", text / "text_encoder/model-1.safetensors")
    assert "model-1.safetensors belongs" in refusal("export", steered, "--out", text, "--overwrite")


def test_an_export_does_not_replace_its_text_encoder(steered, encoder):
    assert "input" in refusal("export", steered, "--out", encoder, "--overwrite")
