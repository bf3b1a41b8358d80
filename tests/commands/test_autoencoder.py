"""A model is only ever used with the autoencoder, and the scaling of its latents, that it was trained with."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch

import trainer
from tests.support.autoencoders import write_autoencoder
from tests.support.runs import assert_same_end, imago, losses, options, refusal, rewind, train
from trainer.storage.checkpoint import content_hash

STATISTICS = {"latents_mean": [0.5, -1.0, 0.0, 2.0], "latents_std": [0.5, 2.0, 1.0, 4.0]}


def train_on(autoencoder, shapes, out):
    return train(shapes, out, network=f"--model.autoencoder {autoencoder} --model.widths 8")


def samples(model):
    return trainer.load(model, precision="fp32").pixels(range(2), 0)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def as_format_1(file):
    content = json.loads(file.read_text())
    content = {key: content[key] for key in content.keys() - {"pins", "scheduler"}} | {"format": 1}
    if "shards" in content:
        del content["sha256"]
        content["sha256"] = content_hash(content)
    file.write_text(json.dumps(content))


@pytest.mark.parametrize(
    "change",
    [lambda folder: write_autoencoder(folder, seed=1), lambda folder: edit(folder / "config.json", scaling_factor=1)],
    ids=["weights", "config"],
)
def test_a_changed_autoencoder_is_refused_everywhere(shapes, tmp_path, change):
    vae, out = write_autoencoder(tmp_path / "vae"), tmp_path / "out"
    run = train_on(vae, shapes, tmp_path / "run")
    imago("export", run, "--out", tmp_path / "model")
    change(vae)
    change(tmp_path / "model/autoencoder")
    for arguments in (
        ("train", "--out", run, "--steps", 20),
        ("train", "--out", run, "--dry-run"),
        ("train", *options(shapes, out, "--init", run, network="")),
        ("sample", run, "--out", out),
        ("evaluate", run, "--copies-only"),
        ("export", run, "--out", out),
    ):
        assert f"the autoencoder {vae} is not the one" in refusal(*arguments)
    with pytest.raises(trainer.UserError, match="model/autoencoder is not the one"):
        trainer.load(tmp_path / "model")


def test_a_moved_autoencoder_is_accepted_and_no_path_is_exported(shapes, tmp_path, monkeypatch):
    vae = write_autoencoder(tmp_path / "vae")
    edit(vae / "config.json", _name_or_path=str(vae))
    (vae / "training.json").write_text(json.dumps({"out": str(vae)}))
    whole = train_on(vae, shapes, tmp_path / "whole")
    run, expected, early = shutil.copytree(whole, tmp_path / "run"), samples(whole), "checkpoints/step_00000004"
    expected_early, moved = samples(whole / early), vae.rename(tmp_path / "renamed")
    assert "If it has moved" in refusal("sample", run, "--out", tmp_path / "out")

    assert_same_end(train_on(moved, shapes, rewind(run, 8)), whole)
    assert np.array_equal(samples(run / early), expected_early)
    monkeypatch.chdir(tmp_path.parent)
    relative = str(moved.relative_to(tmp_path.parent))
    (whole / "config.yaml").write_text((whole / "config.yaml").read_text().replace(str(vae), relative))
    imago("export", whole, "--out", tmp_path / "model")
    assert np.array_equal(samples(tmp_path / "model"), expected)
    assert all(tmp_path.name.encode() not in path.read_bytes() for path in tmp_path.glob("model/**/*.*"))
    train(shapes, tmp_path / "tuned", "--init", tmp_path / "model", "--model.autoencoder", moved, network="")


def test_an_autoencoder_cannot_be_added_to_a_run(run, tmp_path):
    vae = write_autoencoder(tmp_path / "vae")
    assert "--model.autoencoder is None" in refusal("train", "--out", run, "--model.autoencoder", vae)


def test_latents_are_normalised_as_in_diffusers(shapes, tmp_path):
    plain = train_on(write_autoencoder(tmp_path / "plain"), shapes, tmp_path / "plain run")
    run = train_on(write_autoencoder(tmp_path / "vae", **STATISTICS), shapes, tmp_path / "run")
    assert losses(run) != losses(plain)  # the weights are the same, so the cache of latents must tell them apart
    imago("export", run, "--out", tmp_path / "model")
    vae, images = diffusers.AutoencoderKL.from_pretrained(tmp_path / "vae"), torch.randn(2, 3, 8, 8)
    mean, std = (torch.tensor(values).view(1, 4, 1, 1) for values in STATISTICS.values())
    latents, codec = (vae.encode(images).latent_dist.mean - mean) * 3 / std, trainer.load(tmp_path / "model").codec
    torch.testing.assert_close(codec.encode(images), latents, atol=1e-4, rtol=0)
    torch.testing.assert_close(codec.decode(latents), vae(images).sample, atol=1e-4, rtol=0)


def test_a_format_1_model_goes_on_ignoring_the_statistics(shapes, tmp_path):
    """Format 1 trained with them as every format does without them."""
    vae = write_autoencoder(tmp_path / "vae")
    whole = train_on(vae, shapes, tmp_path / "whole")
    expected, run = samples(whole), shutil.copytree(whole, tmp_path / "run")
    imago("export", run, "--out", tmp_path / "old")
    for file in (*run.glob("checkpoints/*/manifest.json"), tmp_path / "old/config.json"):
        as_format_1(file)
    for folder in (vae, tmp_path / "old/autoencoder"):
        edit(folder / "config.json", **STATISTICS)
    imago("export", run, "--out", tmp_path / "new")
    assert all(np.array_equal(samples(model), expected) for model in (run, tmp_path / "old", tmp_path / "new"))

    other = write_autoencoder(tmp_path / "other", seed=1)
    assert "holds another run" in refusal("train", "--out", run, "--model.autoencoder", other)
    imago("train", "--out", rewind(run, 8))
    assert_same_end(run, whole)
    assert np.array_equal(samples(run), expected)
    tuned = train(shapes, tmp_path / "tuned", "--init", tmp_path / "old", "--steps", 1, network="")
    assert trainer.load(tuned).codec.scale == 3
