"""The step of --cuda-graphs. `benchmarks.gpu correctness` checks it on a real GPU."""

import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import trainer
from tests.support.replayed import Graph, replaying
from tests.support.runs import assert_same_end, launch_command, losses, options, refusal, rewind, train
from tests.support.warm import forked
from trainer.config.precedence import new_config
from trainer.run.building import replays
from trainer.storage.checkpoint import newest_good

pytestmark = pytest.mark.slow


def test_a_replayed_run_and_its_resume_give_the_eager_bits(shapes, trained, tmp_path):
    with replaying():
        assert_same_end(run := train(shapes, tmp_path / "run"), trained)
        assert Graph.replays == 3 * 11
        assert_same_end(train(shapes, rewind(run, 4)), trained)


def test_replays_follow_passes_and_regularisation_that_sets_in_late(shapes, tmp_path):
    class Regularize(trainer.Callback):
        every = 3

        def run(self, run):
            run.regularize(run.step / 9)

    small = {"size": 8, "steps": 9, "batch": 8, "accumulate": 2, "precision": "fp32", "model": {"widths": [32]}}
    quiet = {"wandb": {"mode": "disabled"}, "preview": {"final": 0}, "eval": {"count": 0}}
    fit = partial(trainer.fit, shapes, callbacks=[Regularize()], **small, **quiet)
    fit(out=tmp_path / "eager")
    with replaying():
        fit(out=tmp_path / "replayed")
    assert Graph.replays == 3 * 6
    assert_same_end(tmp_path / "replayed", tmp_path / "eager")


def test_three_ranks_without_ddp_train_as_one_and_resume_to_the_same_bits(shapes, trained, tmp_path):
    def launched(out):
        return forked(launch_command(3, *options(shapes, out), target=("tests/support/replayed.py",)))

    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    assert launched(whole).stdout.count("33 replays") == 3
    assert losses(whole) == pytest.approx(losses(trained), rel=1e-4)
    ours, theirs = (newest_good(run / "checkpoints").tensors() for run in (whole, trained))
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=1e-4)
    launched(rewind(shutil.copytree(whole, resumed), 4))
    assert_same_end(resumed, whole)


def test_a_step_that_fills_much_of_the_gpu_is_not_recorded(shapes, trained, tmp_path):
    with replaying(reserved=40):
        assert_same_end(train(shapes, tmp_path / "run"), trained)
    assert Graph.replays == 0


def test_parts_that_ran_compiled_are_warmed_up_again_when_the_compiler_fails(shapes, tmp_path, monkeypatch):
    def fail(*arguments):
        raise torch._dynamo.exc.TorchDynamoException("a full disk")

    monkeypatch.setattr(torch, "compile", lambda part, **options: fail if part.__name__ == "descent" else part)
    with replaying():
        train(shapes, tmp_path / "run", "--compile", "on")
    assert Graph.replays == 3 * 10


def test_a_step_that_cannot_be_recorded_names_the_option(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.models.networks.unet.pixel_norm", lambda x: x / max(1, x.std().item()))
    with replaying():
        assert "--cuda-graphs off" in refusal("train", *options(shapes, tmp_path / "run"))


class Mine(trainer.Denoising):
    pass


@pytest.mark.parametrize(
    ("given", "on_gpu", "objective", "expected"),
    [
        ({}, True, trainer.Denoising(), False),
        ({"cuda_graphs": True}, True, trainer.Denoising(), True),
        ({"cuda_graphs": True}, False, trainer.Denoising(), False),
        ({"cuda_graphs": True}, True, Mine(), False),
    ],
)
def test_graphs_need_a_gpu_and_imagos_own_objective(given, on_gpu, objective, expected):
    assert replays(new_config(given), SimpleNamespace(on_gpu=on_gpu), objective) is expected
