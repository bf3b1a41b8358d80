"""Whole commands on fake CUDA tensors, where a tensor on the wrong device raises and every wait is counted."""

import pytest
import torch

from benchmarks import counts
from benchmarks.fake_cuda import fake_cuda
from tests.support.autoencoders import write_autoencoder
from tests.support.runs import imago
from trainer.config.precedence import RECIPES
from trainer.training.optimizer import MuonAdamW

pytestmark = pytest.mark.slow
# Waits and eager operators do not depend on a network's size.
SMALL = "--size 16 --batch 8 --model.depth 1 --checkpoint.epochs 0 --preview.trajectory 2"


def counted(shapes, *options, gpu="H100", widths="32,32"):
    return counts.waits(gpu, "--data", str(shapes), *SMALL.split(), "--model.widths", widths, *map(str, options))


@pytest.mark.parametrize("recipe", sorted(RECIPES))
def test_no_recipes_step_waits_for_the_device(shapes, tmp_path, recipe):
    more = ["--model.autoencoder", write_autoencoder(tmp_path)] if recipe == "latent" else []
    found = counted(shapes, "--recipe", recipe, *more, widths="64" if "dit" in recipe else "32,32")
    assert (found["waits"], found["precision"]) == (0, "bf16") and found["eager_operators"] < 25


def test_nor_does_it_on_a_t4_in_two_passes_with_a_set_too_large_to_keep_there(shapes, monkeypatch):
    monkeypatch.setattr("trainer.data.stream.MOST_BYTES_ON_DEVICE", 0)
    found = counted(shapes, "--accumulate", 2, gpu="T4")
    assert (found["waits"], found["precision"]) == (0, "fp16") and found["eager_operators"] < 25


@pytest.mark.parametrize("fault", [lambda norm: norm.item(), lambda norm: torch.ones(2).to(norm.device)])
def test_a_planted_wait_is_counted(shapes, monkeypatch, fault):
    step = MuonAdamW.step

    def faulty(*arguments, **keywords):
        fault(norm := step(*arguments, **keywords))
        return norm

    monkeypatch.setattr(MuonAdamW, "step", faulty)
    assert counted(shapes)["waits"] == 1


def test_a_tensor_that_is_planted_on_the_cpu_raises(shapes, monkeypatch):
    monkeypatch.setattr("trainer.models.layers.normalised", lambda x: x * torch.ones(x.shape))
    with pytest.raises(RuntimeError, match="device"):
        counted(shapes)


def test_sampling_waits_no_more_often_for_more_steps_and_evaluation_runs(run, tmp_path):
    waits = []
    for steps in (2, 5):
        with fake_cuda() as counting:
            imago("sample", run, "--out", tmp_path / str(steps), "--count", 3, "--steps", steps)
        waits.append(counting.waits.total())
    assert waits[0] == waits[1] > 0
    with fake_cuda() as counting:
        imago("evaluate", run, "--count", 4)
    assert counting.eager["topk"] and counting.eager["_upsample_bicubic2d_aa"]  # copies, and features
