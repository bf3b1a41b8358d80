"""Choosing sampling options at the end of a run, and advice when a run has outgrown its network."""

import shlex
import shutil
import socket

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_fidelity.metric_kid import kid_features_to_metric

import trainer
from tests.support.runs import assert_same_end, imago, metrics, rewind, tiles, train
from trainer.config.flags import validate
from trainer.config.model import SamplingConfig
from trainer.config.run import Plan
from trainer.evaluation import features
from trainer.evaluation.tuning import Trial, tuned, vividness
from trainer.planning import pacing
from trainer.planning.sizing import Workload
from trainer.sampling.loading import network_type
from trainer.storage import hub_models
from trainer.storage.averages import LONGER
from trainer.storage.checkpoint import newest_good
from trainer.storage.opening import open_model
from trainer.storage.run_folder import RunFolder
from trainer.training.callbacks import quality
from trainer.training.callbacks.copy_check import Check

NAMES = "autoguidance", "sigma_min"
START = SamplingConfig(autoguidance=2, sigma_min=0.1)


def gaussians(seed, count=256):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))


def test_a_trial_has_the_published_kid():
    samples, real = gaussians(0) + 0.3, gaussians(1)
    kid = kid_features_to_metric(samples.double(), real.double(), kid_subset_size=256, kid_subsets=1, verbose=False)
    assert Trial.of(samples, real, 1, 0).kid.value == pytest.approx(kid["kernel_inception_distance_mean"])


@pytest.mark.parametrize(
    ("vivid", "copies", "autoguidance"),
    [
        ({}, {}, 2.5),
        ({2.5: 1.2}, {}, 2),
        ({}, {2.5: 0.01}, 2),
        ({2: 1.2, 2.5: 1.3}, {}, 1.5),
        ({}, {1.5: 0.008, 2: 0.03, 2.5: 0.05}, 1.5),
        ({}, {2: 0.005, 2.5: 0.008}, 2),
    ],
)
def test_the_best_values_are_chosen_unless_garish_or_copying(vivid, copies, autoguidance):
    def trial_of(options):
        scale = options["autoguidance"]
        error = abs(scale - 2.5) + 5 * abs(options["sigma_min"] - 0.04)
        return Trial.of(gaussians(0) + error, gaussians(1), vivid.get(scale, 1), copies.get(scale, 0))

    assert tuned(START, NAMES, trial_of)[0] == {"autoguidance": autoguidance, "sigma_min": 0.04}


def test_chance_alone_seldom_displaces_the_defaults():
    seeds, real = iter(range(1, 1000)), gaussians(0) + 0.5
    choices = [tuned(START, NAMES, lambda _: Trial.of(gaussians(next(seeds)), real, 1, 0))[0] for _ in range(40)]
    assert choices.count({"autoguidance": 2, "sigma_min": 0.1}) >= 32


def test_vividness_tells_contrast_from_colour():
    real = np.random.default_rng(0).integers(96, 160, (8, 8, 8, 3)).astype(np.uint8)
    grey = real.mean(axis=3, keepdims=True)
    assert vividness(grey + 2 * (real - grey), real) == pytest.approx((1, 2), rel=1e-3)
    assert vividness(2 * real[..., :1].astype(int) - 128, real[..., :1]) == pytest.approx((2, 1), rel=1e-3)


@pytest.fixture
def affordable(monkeypatch):
    monkeypatch.setattr(pacing, "TUNING_SHARE", 1e9)
    monkeypatch.setattr(pacing, "TUNING_COUNTS", (16,))
    monkeypatch.setattr(pacing, "FEWEST_IMAGES_TO_TUNE", 10)


@pytest.fixture
def decisive(affordable, monkeypatch):
    """Thumbnails for features, and a judge that prefers whatever it saw last."""
    thumbnails = features.FeatureNetwork("", "", lambda images: F.adaptive_avg_pool2d(images / 255, 2).flatten(1))
    monkeypatch.setattr(quality, "dinov2", lambda *_: thumbnails)
    monkeypatch.setattr(Trial, "beats", lambda *_: True)


def sampling_of(source):
    sampling = open_model(str(source)).config.sampling
    return sampling.autoguidance, sampling.guidance, sampling.sigma_min


def test_the_choice_goes_with_the_model_and_its_last_pictures(shapes, tmp_path, decisive):
    run = train(shapes, tmp_path / "run", "--sampling.guidance", 2)
    imago("export", run, "--out", tmp_path / "export")
    for source in (run, run / "checkpoints/step_00000012", tmp_path / "export"):
        assert sampling_of(source) == (3.1, 2, 0.2)
    assert sampling_of(run / "checkpoints/step_00000008") == (2.4, 2, 0.1)
    fine_tune = train(shapes, tmp_path / "fine-tune", "--init", tmp_path / "export", "--eval.tune", "", network="")
    assert [RunFolder(each).read_config().sampling.autoguidance for each in (run, fine_tune)] == [2.4, 2.4]
    first, model = tiles(run / "samples/final.png")[0, 0], trainer.load(run, precision="fp32")
    for options, is_shown in (({}, True), ({"sigma_min": 0.1}, False)):
        assert (abs(first - model.pixels([0], **options)[0]).max() <= 1) == is_shown


def test_the_chosen_average_is_checked_for_copies_and_handed_out(shapes, tmp_path, decisive, monkeypatch):
    checked, judge = [], Check.judge
    monkeypatch.setattr(Check, "judge", lambda *arguments: checked.append(arguments[1:]) or judge(*arguments))
    run = train(shapes, tmp_path / "run", "--optimizer.decay", 0, "--optimizer.lr", 0.05, "--eval.tune", "ema_length")
    imago("export", run, "--out", tmp_path / "export")
    longer = newest_good(run / "checkpoints").tensors(LONGER)
    for source in (run, tmp_path / "export"):
        torch.testing.assert_close(open_model(str(source)).weights, longer, rtol=0, atol=0)
    (samples, labels), model = checked[-1], trainer.load(run, precision="fp32")
    for options, is_checked in (({}, True), ({"ema_length": 0.05}, False)):
        first = model.pixels([12], seed=12, label=model.classes[labels[0]], **options)[0]
        assert (abs(first.astype(int) - samples[0]).max() <= 1) == is_checked


def test_an_ema_length_that_was_given_stands(shapes, tmp_path, decisive):
    model = open_model(str(train(shapes, tmp_path / "run", "--optimizer.ema-length", 0.03)))
    assert (model.ema_length, model.config.sampling.autoguidance) == (0.03, 3.1)


def test_the_ema_length_is_left_out_before_the_other_options(trained):
    plan = validate(Plan, RunFolder(trained).read_config().options())
    workload = Workload(1000, 1000, 1, (3, 8, 8), 2, network_type(plan), 1, False, 1e11, 0)
    found = []
    for steps in (round(1.1**power) for power in range(200)):
        names, count = pacing.tuning_plan(plan, workload, steps)
        assert pacing.tuning_cost(plan, workload, steps, names, count) <= 0.03 * steps * 3 * plan.batch
        found.append((len(names), count))
    assert list(dict.fromkeys(found)) == [(0, 0), (3, 256), (4, 256), (4, 512), (4, 1024)]


@pytest.mark.slow
def test_it_is_repeated_after_a_kill_and_gives_way_to_the_user(shapes, tmp_path, decisive):
    run = train(shapes, tmp_path / "run")
    assert_same_end(train(shapes, rewind(shutil.copytree(run, tmp_path / "killed"), 8)), run)
    imago("train", "--out", run, "--sampling.autoguidance", 1.2)
    assert sampling_of(run) == (1.2, 1.75, 0.2)
    imago("train", "--out", run, "--steps", 14, "--sampling.steps", 3)
    assert sampling_of(run) == (1.2, 1.75, 0.2)
    assert [row["step"] for row in metrics(run) if "tuned_sigma_min" in row] == [12, 14]
    imago("train", "--out", run, "--eval.tune", "")
    assert sampling_of(run) == (1.2, 1.5, 0.1)


def test_without_the_feature_network_a_run_ends_with_its_defaults(shapes, tmp_path, affordable, monkeypatch, capsys):
    monkeypatch.setattr(features, "DINOV2", str(tmp_path / "missing"))
    assert sampling_of(train(shapes, tmp_path / "run")) == (2.4, 1.5, 0.1)
    assert "stay as they are: cannot load DINOv2" in capsys.readouterr().err


def test_a_short_run_spends_nothing_on_it(trained):
    assert not any(name.startswith("tuned_") for row in metrics(trained) for name in row)


def test_a_much_longer_budget_names_a_command_for_a_larger_network(shapes, tmp_path, capsys):
    data, run = shutil.copytree(shapes, tmp_path / "my $images"), tmp_path / "it's a trial"
    train(data, run, "--dataset.flip", "off", "--diffusion.loss", "l1", "--held-out", 0, network="")
    (run / "STOP").touch()
    imago("train", "--out", run, "--steps", 100)
    assert "larger" not in capsys.readouterr().err
    (run / "STOP").touch()
    imago("train", "--out", run, "--steps", 4000)
    (command,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("  imago train"))
    imago(*shlex.split(command)[1:], "--stop.minutes", 1e-6)
    trial, fresh = (RunFolder(each).read_config() for each in (run, tmp_path / "it's a trial-larger"))
    assert (trial.model.widths[0], fresh.model.widths[0]) == (32, 64)
    assert (fresh.data, fresh.size, fresh.dataset, fresh.steps) == (trial.data, trial.size, trial.dataset, 4000)
    assert (fresh.diffusion.loss, fresh.held_out, fresh.batch, fresh.wandb.mode) == ("l1", 0, 12, "disabled")


def test_a_hub_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr("trainer.data.sources.hub.PATIENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(trainer.UserError, match=r"TimeoutError|timed out"):
            hub_models.fetch("nobody/nothing")
