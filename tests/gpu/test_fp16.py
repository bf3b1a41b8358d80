"""The real step in fp16, which a CPU can compute though it is refused there."""

import shutil

import pytest
import torch

from tests.support.runs import assert_same_end, losses, metrics, rewind, train
from trainer.storage.checkpoint import newest_good
from trainer.training.loss_scale import LossScale

pytestmark = pytest.mark.slow
STEPS = "--steps", 36, "--log.every", 1, "--checkpoint.every", 10, "--checkpoint.keep", 9


@pytest.fixture(autouse=True)
def quick_scale(monkeypatch):
    monkeypatch.setattr("trainer.training.loss_scale.FIRST_SCALE", 2.0**24)
    monkeypatch.setattr("trainer.training.loss_scale.STEPS_TO_DOUBLE", 3)


def test_the_scale_follows_torchs_own():
    ours, theirs = LossScale(dynamic=True), torch.amp.GradScaler("cpu", 2.0**24, growth_interval=3)
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight])
    for is_finite in torch.rand(60, generator=torch.Generator().manual_seed(0)) > 0.25:
        weight.grad = theirs.scale(1 / is_finite.float())
        theirs.step(optimizer)
        theirs.update()
        ours.update(is_finite)
        assert ours.stored().items() <= theirs.state_dict().items()


def test_overflows_are_skipped_and_the_run_learns_as_in_fp32_and_resumes_to_the_same_bits(
    shapes, tmp_path, monkeypatch
):
    exact = train(shapes, tmp_path / "fp32", *STEPS)
    monkeypatch.setattr("trainer.hardware.resolved_precision", lambda *_: "fp16")
    whole = train(shapes, tmp_path / "fp16", *STEPS)
    skipped = [row["skipped_steps"] for row in metrics(whole)]
    assert skipped[:2] == [1, 2] and skipped[15] < skipped[-1] < 18  # at the start, and whenever it has grown again
    assert all(tensor.isfinite().all() for tensor in newest_good(whole / "checkpoints").tensors().values())
    ours, theirs = (max(row.get("grad_norm", 0) for row in metrics(run)[-10:]) for run in (whole, exact))
    assert 0.5 < ours / theirs < 2
    assert losses(whole)[-1] == pytest.approx(losses(exact)[-1], rel=0.15)
    assert_same_end(train(shapes, rewind(shutil.copytree(whole, tmp_path / "resumed"), 20), *STEPS), whole)
