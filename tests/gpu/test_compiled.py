"""The compiled step, which is the default on a GPU."""

import json
import shutil
import sys
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters

import trainer
from benchmarks.fake_cuda import fake_cuda
from tests.support.runs import assert_same_end, launch_command, losses, options, rewind, train
from tests.support.warm import forked
from trainer.storage.checkpoint import newest_good

pytestmark = pytest.mark.slow
ONE_LEVEL = "--model.widths 128 --model.depth 1 --model.attended 0"  # over 1 MB, so that DDP cuts its graph


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


def test_two_compiled_ranks_train_as_one_eager_one_and_resume_to_the_same_bits(shapes, tmp_path):
    eager, whole, resumed = (
        train(shapes, tmp_path / "eager", network=ONE_LEVEL),
        tmp_path / "whole",
        tmp_path / "resumed",
    )
    result = forked(launch_command(2, *options(shapes, whole, "--compile", network=ONE_LEVEL)))
    assert "Compiling the step" in result.stderr and "Compiled in" in result.stderr
    assert losses(whole) == pytest.approx(losses(eager), rel=1e-4)
    ours, theirs = (newest_good(run / "checkpoints").tensors() for run in (whole, eager))
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=1e-4)
    rewind(shutil.copytree(whole, resumed), 4)
    forked(launch_command(2, *options(shapes, resumed, "--compile", network=ONE_LEVEL)))
    assert_same_end(resumed, whole)


def compile_with(monkeypatch, bw_compiler):
    backend = aot_autograd(fw_compiler=as_it_is, bw_compiler=bw_compiler)
    compile = partial(torch.compile, backend=backend)
    monkeypatch.setattr(torch, "compile", lambda function, options, dynamic: compile(function, dynamic=dynamic))


def as_it_is(graph, inputs):
    return make_boxed_func(graph.forward)


class Unusual(trainer.Denoising):
    """Looks at a gradient, takes turns among its heads, and returns a figure that it made on the CPU."""

    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ParameterList(torch.ones(()) for _ in range(3))

    def forward(self, denoiser, batch):
        loss = super().forward(denoiser, batch)["loss"]
        if not loss.is_cuda:
            loss = loss / (1 + torch.autograd.grad(loss, denoiser.network.head.bias, retain_graph=True)[0].norm())
        return {"loss": loss * self.heads[batch.step % 3], "turn": torch.tensor(batch.step % 3)}


def test_someone_elses_objective_may_do_all_that_it_could_eagerly(shapes, tmp_path, monkeypatch):
    quick = {"size": 8, "steps": 4, "batch": 4, "model": {"widths": [32]}, "sampling": {"steps": 2}, "compile": True}
    fit = partial(trainer.fit, shapes, wandb={"mode": "disabled"}, preview={"final": 0}, eval={"count": 0}, **quick)
    with fake_cuda():
        fit(objective=Unusual(), out=tmp_path / "on a gpu")
    compile_with(monkeypatch, as_it_is)
    counters.clear()
    fit(objective=Unusual(), out=tmp_path / "compiled")
    assert counters["stats"]["unique_graphs"] == 2  # the batch and the denoiser


def test_a_backward_pass_that_does_not_compile_is_run_eagerly(shapes, trained, tmp_path, monkeypatch, capsys):
    def stale(graph, inputs):
        raise OSError(116, "Stale file handle")

    compile_with(monkeypatch, stale)
    assert_same_end(train(shapes, tmp_path / "run", "--compile"), trained)
    message = capsys.readouterr().err
    assert message.count("runs eagerly") == 1 and "Stale file handle" in message


def test_ranks_keep_the_same_weights_when_only_one_can_compile(shapes, tmp_path):
    command = launch_command(2, *options(shapes, tmp_path, "--compile"), target=("tests/support/half_compiled.py",))
    result = forked(command)
    assert "failed on rank 1, so all ranks run eagerly" in result.stderr and "the ranks agree" in result.stdout


def test_no_recipe_breaks_a_graph_or_compiles_twice_on_32_ranks(shapes):
    result = forked([sys.executable, "-m", "tests.support.fake_ranks", str(shapes)])
    graphs = json.loads(result.stdout)
    assert "Grad strides do not match" not in result.stderr
    assert graphs == dict.fromkeys(["blog", "default", "diffusers", "dit-b", "dit-s", "latent"], 3)


def test_the_default_step_takes_under_450_launches_on_an_h100():
    eager, compiled = map(
        json.loads, forked([sys.executable, "-m", "benchmarks.counts", "waits", "launches"]).stdout.splitlines()
    )
    assert eager["waits"] == 0 and eager["eager_operators"] < 25
    assert min(compiled["forward"], compiled["backward"]) > 100  # so they are being counted
    assert eager["eager_operators"] + compiled["compiled_launches"] < 450
