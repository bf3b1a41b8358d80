"""Autoguidance: where the guide comes from, where it goes, and what it does."""

import shutil

import numpy as np
import pytest
import torch

import trainer
from tests.support.runs import assert_same_end, imago, losses, refusal, rewind, train
from trainer.diffusion.guidance import guided_estimate
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.opening import open_model
from trainer.training.guide import is_snapshot

# The snapshots are at steps 16, 27, 44 and 74.
LONG = "--steps", 80, "--checkpoint.milestones", 27, "--checkpoint.every", 0, "--sampling.steps", 6


@pytest.fixture(scope="module")
def guided(shapes, tmp_path_factory):
    return train(shapes, tmp_path_factory.mktemp("guided") / "run", *LONG)


def pixels(source, **sampling):
    return trainer.load(source, precision="fp32").pixels(range(4), **sampling)


def test_each_kind_of_guidance_adds_its_own_difference():
    def denoiser(x, sigma, condition):
        return x + condition.view(-1, 1, 1, 1)

    x, condition = torch.full((2, 1, 1, 1), 10.0), torch.ones(2, 1)
    estimate = guided_estimate(denoiser, x, 1.0, condition, 1.5, lambda x, sigma, condition: x - 3, 2)
    assert estimate.flatten().tolist() == [11 + 0.5 * 1 + 1 * 4] * 2


def test_at_any_step_the_guide_has_trained_three_to_five_times_less():
    snapshots = [step for step in range(1, 100_000) if is_snapshot(step)]
    for guide, _, since, until in zip(*(snapshots[start:] for start in range(4)), strict=False):
        assert 2.7 < since / guide < (until - 1) / guide < 4.7
    assert len(snapshots) == 18


def test_the_guide_is_an_earlier_average(guided):
    earlier = Checkpoint.verified(guided / "checkpoints/step_00000027").tensors("ema.")
    rounded = {name: each.bfloat16().float() if "network." in name else each for name, each in earlier.items()}
    torch.testing.assert_close(open_model(str(guided)).guide, rounded, rtol=0, atol=0)


def test_it_changes_the_samples_and_not_the_training(shapes, guided, tmp_path):
    plain = train(shapes, tmp_path / "plain", *LONG, "--sampling.autoguidance", 1)
    assert losses(plain) == losses(guided)
    assert np.array_equal(pixels(plain), pixels(guided, autoguidance=1))
    assert not np.array_equal(pixels(plain), pixels(guided))
    assert not open_model(str(plain)).guide
    assert "without a guide" in refusal("sample", plain, "--autoguidance", 2, "--out", tmp_path / "samples")


@pytest.mark.parametrize(("size", "sigma_min"), [(8, 0.1), (8, 0.005), (64, 0.1), (256, 0.1)])
@pytest.mark.slow
def test_a_default_sample_takes_no_more_than_24_network_calls(shapes, tmp_path, size, sigma_min):
    quick = {"preview": {"final": 0}, "eval": {"count": 0}, "wandb": {"mode": "disabled"}, "dataset": {"labels": False}}
    model = trainer.fit(shapes, size=size, steps=1, batch=1, model={"widths": [8]}, out=tmp_path, **quick)
    calls = []
    for denoiser in (model.denoiser, model.guide):
        denoiser.register_forward_hook(lambda module, *_: calls.append(module))
    model.sample(sigma_min=sigma_min)
    assert len(calls) <= 24 and calls.count(model.guide) >= 6


def test_it_travels_in_an_export_and_into_a_fine_tune(shapes, guided, tmp_path):
    imago("export", guided, "--out", tmp_path / "export")
    assert np.array_equal(pixels(tmp_path / "export"), pixels(guided))
    more = "--init", tmp_path / "export", "--optimizer.lr", 1e-12, "--steps", 20
    tuned = open_model(str(train(shapes, tmp_path / "tuned", *more, network="")))
    torch.testing.assert_close(tuned.guide, open_model(str(guided)).guide, rtol=0, atol=0)


@pytest.mark.slow
def test_it_resumes_exactly_and_outlasts_being_turned_off(shapes, guided, tmp_path):
    resumed, paused = (rewind(shutil.copytree(guided, tmp_path / name), 27) for name in ("resumed", "paused"))
    assert_same_end(train(shapes, resumed, *LONG), guided)
    train(shapes, paused, *LONG, "--sampling.autoguidance", 1)
    assert np.array_equal(pixels(paused, autoguidance=2.4), pixels(guided))


def test_it_can_be_turned_on_when_a_run_is_made_longer(shapes, tmp_path):
    run = train(shapes, tmp_path / "run", "--sampling.autoguidance", 1)
    before = open_model(str(run)).weights
    imago("train", "--out", run, "--steps", 14, "--sampling.autoguidance", 2)
    torch.testing.assert_close(open_model(str(run)).guide, before, rtol=0, atol=0)
