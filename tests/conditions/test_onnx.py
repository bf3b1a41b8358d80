"""Tracing takes seconds, so each of a few models has many of the features."""

import json
import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import trainer
from tests.support.autoencoders import write_autoencoder
from tests.support.runs import ROOT, completed, imago, refusal, train
from trainer.diffusion.samplers import SAMPLERS
from trainer.sampling.onnx_export import folder as onnx_folder
from trainer.sampling.onnx_export.recurrence import recurrence_of
from trainer.storage.export import write_export
from trainer.storage.opening import open_model

pytestmark = pytest.mark.slow
WITHOUT_TORCH = """
import os, pickle, runpy, sys
sys.modules["torch"] = sys.modules["trainer"] = None
os.chdir(sys.argv.pop(1))
sample = runpy.run_path("onnx/sample.py", run_name="__main__")["sample"]
results = [sample(**call) for call in pickle.load(open("calls", "rb"))]
pickle.dump(results, open("results", "wb"))
"""
SIGMAS = [20.0, 7.0, 2.0, 0.5, 0.1, 0.0]


def exported(run, folder, *flags, **sampling):
    """With shaken weights, since after 12 steps the guide and the conditions would hardly show."""
    saved, random = open_model(str(run)), torch.Generator().manual_seed(0)

    def shaken(state):
        noise = {name: torch.randn(each.shape, generator=random) for name, each in state.items()}
        return {name: each + 0.05 * noise[name] * name.startswith("network") for name, each in state.items()}

    config = saved.config.updated({f"sampling.{name}": value for name, value in sampling.items()})
    (folder / "model").mkdir()
    write_export(
        replace(saved, config=config, weights=shaken(saved.weights), guide=shaken(saved.guide)), folder / "model"
    )
    imago("export", folder / "model", "--format", "onnx", "--out", folder / "onnx", *flags)
    for file in (folder / "onnx").iterdir():
        content = file.read_bytes()
        assert not any(word in content for word in (bytes(ROOT), bytes(folder.parent), b"site-packages", b"pkg.torch"))
    assert (folder / "onnx/sample.py").read_text() in (folder / "onnx/README.md").read_text()
    return trainer.load(folder / "model", precision="fp32", trust_code=True)


def from_script(folder, calls, *arguments):
    (folder / "calls").write_bytes(pickle.dumps(calls))
    completed([sys.executable, "-c", WITHOUT_TORCH, folder, *arguments])
    return pickle.loads((folder / "results").read_bytes())


def distance(one, other):
    assert (one.shape, one.dtype) == (other.shape, other.dtype)
    return np.abs(one.astype(float) - other).max()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_samplers_table_takes_its_steps(sampler):
    def denoise(x, sigma):
        return (x / (1 + sigma)).sin()

    noise, table = torch.randn(6, 50, generator=torch.Generator().manual_seed(0)), recurrence_of(sampler, SIGMAS)
    *_, expected = SAMPLERS[sampler](denoise, 20 * noise[0], SIGMAS, iter(noise[1:]).__next__)
    x = earlier = 20 * noise[0]
    for sigma, (a, b, c, d), draw in zip(table.sigmas, table.weights.tolist(), table.draws, strict=True):
        estimate = denoise(x, float(sigma))
        x, earlier = a * x + b * estimate + c * earlier + d * noise[draw], estimate
    torch.testing.assert_close(x, expected)
    assert table.draw_count == (5 if sampler in ("ddpm", "dpmpp-2m-sde", "dpmpp-2m-half") else 1)


def test_a_sampler_that_fits_no_table_is_refused(monkeypatch):
    def third_order(denoise, x, sigmas, fresh_noise):
        estimates = []
        for sigma in sigmas[:-1]:
            estimates.append(denoise(x, sigma))
            yield (x := x / 2 + sum(estimates[-3:]))

    monkeypatch.setitem(SAMPLERS, "third", third_order)
    with pytest.raises(trainer.UserError, match="cannot be exported"):
        recurrence_of("third", SIGMAS)


def test_the_default_model_draws_our_samples_without_torch(shapes, tmp_path):
    run = train(shapes, tmp_path / "run", network="--model.widths 32 --model.attended 1")
    model = exported(run, tmp_path, steps=6, guidance=2, autoguidance=2)
    in_turn, squares = from_script(tmp_path, [{"count": 3, "seed": 5}, {"count": 1, "label": "square"}])
    assert distance(in_turn, model.pixels(range(3), 5)) <= 1
    assert distance(squares, model.pixels([0], label="square")) <= 1
    for other in ({"guidance": 1}, {"autoguidance": 1}, {"label": "square"}):
        assert distance(in_turn, model.pixels(range(3), 5, **other)) > 5
    assert Image.open(tmp_path / "sample.png").size == (32, 8)

    with pytest.raises(trainer.UserError, match="is an ONNX export"):
        trainer.load(tmp_path / "onnx")
    assert "model.onnx belongs to another" in refusal("export", run, "--out", tmp_path / "onnx", "--overwrite")

    asked, expected = onnx_folder.trial(model)
    with pytest.raises(trainer.UserError, match="draws other images"):
        onnx_folder.check(model, tmp_path / "onnx", asked | {"seed": 1}, expected)


def test_a_transformer_of_latents_takes_every_condition(described, encoder, tmp_path, monkeypatch):
    network = "--model.kind dit --model.widths 32 --model.depth 1 --diffusion.process ddpm --condition.inpaint"
    text = "--condition.text", "caption", "--condition.encoder", encoder, "--condition.columns", "colour,weight"
    latents = "--model.autoencoder", write_autoencoder(tmp_path / "vae"), "--diffusion.prediction", "velocity"
    run = train(described / "photos", tmp_path / "run", *text, *latents, "--size", "8x12", network=network)
    monkeypatch.setattr(onnx_folder, "MOST_BYTES_INSIDE", 0)
    model = exported(run, tmp_path, sampler="heun", steps=3, autoguidance=1)
    assert (tmp_path / "onnx/model.onnx.data").exists() and not (tmp_path / "onnx/samples.png").exists()
    image, mask = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8), np.zeros((8, 12), bool)
    mask[1:6, 2:] = True
    Image.fromarray(image).save(tmp_path / "in.png")
    Image.fromarray(mask).save(tmp_path / "mask.png")
    asked = [{}, {"prompt": " a blue square"}, {"attributes": {"colour": "red"}}, {"attributes": {"weight": 3.3}}]
    calls = [{"image": image, "mask": mask, "count": 3, **each} for each in asked]
    results = from_script(tmp_path, calls, "in.png", "mask.png", "a", "disc")
    for each, theirs in zip(asked, results, strict=True):
        assert distance(theirs, model.pixels(range(3), input=image, mask=mask, **each)) <= 1
        assert (theirs[:, ~mask] == image[~mask]).all() and (not each or distance(theirs, results[0]) > 2)
    assert (tmp_path / "in-sample.png").exists()
    assert [*json.loads((tmp_path / "onnx/onnx.json").read_text())["attributes"]] == ["colour", "weight"]


def test_an_upscaler_of_deep_data_works_in_its_units(tmp_path):
    values = np.random.default_rng(0).integers(1000, 9000, (24, 8, 8, 2)).astype(np.uint16)
    np.save(tmp_path / "bands.npy", values)
    network = "--model.target examples.tiny_network:Tiny --condition.upscale 2 --diffusion.process flow"
    run = train(tmp_path / "bands.npy", tmp_path / "run", "--dataset.channels", 2, network=network)
    model = exported(run, tmp_path, "--trust-code", sampler="ddim", autoguidance=1)
    np.save(tmp_path / "in.npy", small := values[0, :4, :4])
    (theirs,) = from_script(tmp_path, [{"image": small, "count": 3}], "in.npy")
    assert distance(theirs, model.pixels(range(3), input=small)) <= 1 and np.ptp(theirs) > 1000
    assert np.load(tmp_path / "in-sample.npy").shape == (1, 8, 8, 2)


def test_what_cannot_be_exported_is_refused_before_anything_is_written(trained, tmp_path, monkeypatch):
    def fail(*arguments, **keywords):
        raise torch.onnx.OnnxExporterError("a page of advice") from RuntimeError("no such operator")

    monkeypatch.setattr(torch.onnx, "export", fail)
    assert "no such operator" in refusal("export", trained, "--format", "onnx", "--out", tmp_path / "out")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "[onnx]" in refusal("export", trained, "--format", "onnx", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
