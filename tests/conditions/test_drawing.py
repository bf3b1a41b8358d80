"""Walks, trajectories, redrawn copies, and edits with another weight average."""

import weakref

import numpy as np
import pytest
import torch

import trainer
from tests.support.runs import imago
from trainer.evaluation.copies import CopySearch, unlabelled
from trainer.evaluation.filtering import without_copies
from trainer.sampling.walk import Stop, noise_between


@pytest.fixture(scope="module")
def model(trained):
    return trainer.load(trained, precision="fp32")


def test_a_walks_noise_keeps_its_variance_between_the_stops(model):
    noises = noise_between(model, 0, [Stop(0, {}), Stop(1, {})], (3, 32, 32), torch.linspace(0, 1, 5))
    assert next(noises).var(dim=(1, 2, 3)).tolist() == pytest.approx([1] * 5, abs=0.1)


def test_a_copy_is_drawn_again_in_its_own_class():
    """With three classes, since a stride of 2³² keeps two in their turns by luck."""
    training, new = np.random.default_rng(0).integers(256, size=(2, 30, 4, 4, 3), dtype=np.uint8)

    def draw(indices):
        return training[indices] if max(indices) < 6 else new[: len(indices)]

    search = CopySearch(unlabelled(training), unlabelled(new[:0]))
    first, again = without_copies(draw, search, count=6, cycle=[0, 1, 2], batch=6)
    assert first.left_out.tolist() == again.places.tolist() == [*range(6)]
    assert (again.indices % 3).tolist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize(("frames", "last", "moments"), [(3, None, [0, 4, 8]), (5, 2, [6, 7, 8]), (1, 100, [8])])
def test_a_trajectory_holds_only_the_moments_that_it_shows(model, monkeypatch, frames, last, moments):
    every = np.stack([model.decoded(state) for state in model.states([0], 0, steps=8)])
    states, alive = model.states, weakref.WeakValueDictionary()

    def watched(*arguments, **keywords):
        for step, state in enumerate(states(*arguments, **keywords)):
            alive[step] = state
            assert len(alive) <= 2
            yield state

    monkeypatch.setattr(model, "states", watched)
    assert np.array_equal(model.trajectory([0], 0, frames, last, steps=8), every[moments])


@pytest.mark.parametrize("length", [0, 0.02])
def test_edits_take_a_chosen_ema_length(model, run, length):
    image = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)

    def edits(model, **sampling):
        asked = {"input": image}, {"input": image, "mask": np.tri(8, dtype=bool)}, {"tile": True}
        drawn = [model.sample(1, **each, **sampling) for each in asked] + [model.interpolate(2, frames=1, **sampling)]
        return [samples.array() for samples in drawn]

    imago("settings", run, "--ema-length", length)
    saved = edits(trainer.load(run, precision="fp32"))
    for chosen, expected, usual in zip(edits(model, ema_length=length), saved, edits(model), strict=True):
        assert np.array_equal(chosen, expected) and not np.array_equal(chosen, usual)


@pytest.mark.parametrize(("device", "message"), [("gpu", "takes a name such as"), ("cuda:1", "finds no such GPU")])
def test_load_refuses_a_device_that_is_not_there(trained, device, message):
    with pytest.raises(trainer.UserError, match=message):
        trainer.load(trained, device=device)
