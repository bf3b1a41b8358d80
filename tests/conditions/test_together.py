"""Conditions with each other, and with the other ways to train."""

import shutil

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import trainer
from benchmarks.fake_cuda import fake_cuda
from tests.gpu.test_compiled import as_it_is, compile_with
from tests.support.autoencoders import write_autoencoder
from tests.support.replayed import replaying
from tests.support.runs import NETWORK, assert_same_end, launch_command, losses, options, rewind, train
from tests.support.warm import forked

pytestmark = pytest.mark.slow
TRANSFORMER = "--model.kind dit --model.widths 32 --model.depth 1 --model.checkpointing"


@pytest.fixture(scope="module")
def everything(encoder):
    text = "--condition.text", "caption", "--condition.encoder", encoder
    return *text, "--condition.columns", "colour,weight", "--condition.inpaint", "--dataset.labels"


@pytest.fixture(scope="module")
def whole(described, everything, tmp_path_factory):
    return train(described / "photos", tmp_path_factory.mktemp("runs") / "whole", *everything)


@pytest.mark.parametrize(("kind", "network"), [("image", NETWORK), ("upscale", TRANSFORMER), ("inpaint", NETWORK)])
def test_latents_resume_to_the_same_bits(described, everything, tmp_path, kind, network):
    given = {"image": described / "negatives", "upscale": 2, "inpaint": "on"}[kind]
    more = *everything[:6], f"--condition.{kind}", given, "--model.autoencoder", write_autoencoder(tmp_path / "vae")
    whole = train(described / "photos", tmp_path / "whole", *more, network=network)
    resumed = rewind(shutil.copytree(whole, tmp_path / "resumed"), 8)
    assert_same_end(train(described / "photos", resumed, *more, network=network), whole)


def test_two_ranks_in_two_passes_train_as_one(described, everything, whole, tmp_path):
    forked(launch_command(2, *options(described / "photos", tmp_path, *everything, "--accumulate", 2)))
    assert losses(tmp_path) == pytest.approx(losses(whole), rel=1e-4)


def test_the_step_is_fit_for_a_gpu(described, everything, whole, tmp_path, monkeypatch):
    with replaying():
        assert_same_end(train(described / "photos", tmp_path / "replayed", *everything), whole)
    quiet = "--preview.final", 0, "--eval.count", 0, "--steps", 2
    with fake_cuda():
        train(described / "photos", tmp_path / "on a gpu", *everything, *quiet)
    torch.compiler.reset()
    compile_with(monkeypatch, as_it_is)
    counters.clear()
    train(described / "photos", tmp_path / "compiled", *everything, *quiet, "--compile")
    assert counters["stats"]["unique_graphs"] == 3 and not counters["graph_break"]


def test_a_fine_tune_keeps_its_conditions_and_takes_new_ones(described, everything, whole, trained, tmp_path):
    def tuned(source, out, *more):
        run = train(described / "photos", tmp_path / out, "--init", source, "--optimizer.lr", 1e-12, *more, network="")
        return trainer.load(run, precision="fp32")

    options = tuned(whole, "same").config.condition
    assert (options.text, options.columns, options.inpaint) == ("caption", ("colour", "weight"), True)
    before, after = trainer.load(trained, precision="fp32"), tuned(trained, "text", *everything[:4], "--dataset.labels")
    settings = {"autoguidance": 1, "sigma_min": 0.1}
    assert np.abs(after.pixels(range(4), **settings).astype(int) - before.pixels(range(4), **settings)).max() <= 1
    stem = tuned(trained, "upscaler", "--condition.upscale", 2).denoiser.network.stem.weight
    torch.testing.assert_close(stem[:, :6], before.denoiser.network.stem.weight)
    assert stem[:, 6:].abs().max() < 1e-6
