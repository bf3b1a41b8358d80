"""Choosing the length of the weight average after training."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import trainer
from tests.support.runs import imago, refusal, tiles, train
from trainer.storage.averages import LONGER, synthesized
from trainer.storage.checkpoint import newest_good
from trainer.storage.opening import open_model


@pytest.fixture(scope="module", params=[0, 0.5], ids=["steady rate", "falling rate"])
def runs(shapes, tmp_path_factory, request):
    """The same training under two lengths. Each also tracks twice its own."""
    more = "--steps", 60, "--checkpoint.every", 0, "--optimizer.decay", request.param, "--eval.count", 0
    return [
        train(shapes, tmp_path_factory.mktemp("run"), *more, "--optimizer.ema-length", each) for each in (0.05, 0.035)
    ]


def pixels(source, **sampling):
    return trainer.load(source, precision="fp32").pixels(range(2), **sampling).astype(int)


def distance(first, second):
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm().item()


@pytest.mark.parametrize("length", [0.035, 0.07])
@pytest.mark.slow
def test_a_synthesized_average_is_near_one_that_was_tracked_at_that_length(runs, length):
    ours, theirs = (open_model(str(run)) for run in runs)
    assert distance(ours.tracked[0], theirs.tracked[0]) == 0
    made, true = synthesized(ours.tracked, length, ours.config.optimizer.decay), theirs.tracked[length]
    assert distance(made, true) < 0.4 * min(distance(state, true) for state in ours.tracked.values())


def test_the_longer_average_is_that_of_twice_the_length(shapes, trained, tmp_path):
    doubled = open_model(str(train(shapes, tmp_path, "--optimizer.ema-length", 0.1)))
    assert distance(open_model(str(trained)).tracked[0.1], doubled.weights) == 0


def test_counters_and_masks_are_not_mixed():
    def state(value):
        return {"weight": torch.tensor(value), "count": torch.tensor(int(value)), "mask": torch.tensor([0, -torch.inf])}

    mixed = synthesized({0: state(3.0), 0.05: state(2.0), 0.1: state(1.0)}, 0.075, decay=0.5)
    assert 1 < mixed["weight"] < 2
    assert (mixed["count"].item(), mixed["mask"].tolist()) == (2, [0, -torch.inf])


def test_a_named_length_reaches_samples_exports_and_the_last_pictures(shapes, tmp_path):
    run, export = train(shapes, tmp_path / "run", "--optimizer.decay", 0, "--optimizer.lr", 0.05), tmp_path / "export"
    own, named = pixels(run), pixels(run, ema_length=0.08)
    assert abs(own - named).max() > 4
    imago("sample", run, "--ema-length", 0.08, "--count", 2, "--precision", "fp32", "--npz", tmp_path / "samples.npz")
    assert np.array_equal(np.load(tmp_path / "samples.npz")["arr_0"], named)
    imago("settings", run, "--ema-length", 0.08)
    imago("train", "--out", run)
    imago("export", run, "--out", export)
    assert np.array_equal(pixels(run), named) and np.array_equal(pixels(export), named)
    assert abs(tiles(run / "samples/final.png")[0, 0] - named[0]).max() <= 1
    assert np.array_equal(pixels(run, ema_length=0.05), own)
    assert "one weight average" in refusal("sample", export, "--ema-length", 0.05, "--out", tmp_path / "samples")
    assert "one weight average" in refusal("settings", export, "--ema-length", 0.05)


def test_a_length_beyond_those_tracked_gives_the_longest_and_a_warning(trained, tmp_path, capsys):
    imago("sample", trained, "--ema-length", 0.21, "--count", 2, "--batch", 1, "--out", tmp_path)
    assert capsys.readouterr().err.count("takes its longest, 0.1.") == 1
    tracked = open_model(str(trained)).tracked
    torch.testing.assert_close(synthesized(tracked, 0.21, decay=0.5), tracked[0.1])


def test_a_run_that_began_without_the_longer_average_goes_on_without(tmp_path):
    stored = Path(__file__).parents[1] / "storage/formats/5"
    run = shutil.copytree(stored / "run", tmp_path / "run")
    imago("train", "--out", run, "--data", stored / "images.zip", "--sampling.ema-length", 0.02)
    assert not newest_good(run / "checkpoints").tensors(LONGER)
    raw, average = (model := open_model(str(run))).tracked.values()
    assert 0 < distance(raw, model.weights) < distance(raw, average)
