import shutil
import time

import pytest
import torch

from tests.support.networks import faulty
from tests.support.runs import assert_same_end, imago, metrics, options, refusal, rewind, saved_steps, status, train
from trainer.storage import checkpoint
from trainer.storage.checkpoint import Checkpoint


def tensors_at(run, step):
    return Checkpoint.verified(run / f"checkpoints/step_{step:08d}").tensors()


def test_a_non_finite_gradient_changes_nothing_and_is_counted(shapes, tmp_path):
    run = train(shapes, tmp_path / "run", *faulty("nan", 12, last=12), "--checkpoint.every", 1)
    torch.testing.assert_close(tensors_at(run, 12), tensors_at(run, 11), rtol=0, atol=0)
    assert [row["skipped_steps"] for row in metrics(run)] == [0, 0, 0, 1]


def test_a_run_that_skipped_a_step_resumes_to_the_same_bits(shapes, tmp_path):
    fault = faulty("nan", 6, last=6)  # the resumed run ends before its sixth call
    whole = train(shapes, tmp_path / "whole", *fault)
    resumed = rewind(shutil.copytree(whole, tmp_path / "resumed"), 8)
    assert_same_end(train(shapes, resumed, *fault), whole)


def test_lasting_divergence_stops_and_names_the_step_and_the_last_good_checkpoint(shapes, tmp_path):
    message = refusal("train", *options(shapes, tmp_path / "run", *faulty("nan", 10), "--steps", 100))
    assert "from step 10 to step 34" in message and "step_00000008" in message
    assert (saved_steps(tmp_path / "run"), status(tmp_path / "run")["state"]) == ([4, 8], "failed")


@pytest.mark.parametrize("rate", [1, 3, 30])
@pytest.mark.parametrize("steps", [20, 60])
def test_a_finite_explosion_is_divergence_and_is_never_saved(shapes, tmp_path, capsys, rate, steps):
    run = tmp_path / "run"
    arguments = (
        "--size",
        8,
        "--model.widths",
        "8,16",
        "--steps",
        steps,
        "--optimizer.lr",
        rate,
        "--checkpoint.every",
        10,
    )
    assert "training diverged" in refusal(
        "train", "--data", shapes, "--out", run, "--wandb.mode", "disabled", *arguments
    )
    assert (status(run)["state"], saved_steps(run)) == ("failed", [])
    assert "longer run" not in capsys.readouterr().err


def test_an_explosion_that_leaves_nothing_learned_is_divergence(shapes, tmp_path):
    arguments = "--size", 8, "--model.widths", "8,16", "--steps", 60, "--optimizer.lr", 0.08, "--wandb.mode", "disabled"
    assert "training diverged" in refusal("train", "--data", shapes, "--out", tmp_path / "run", *arguments)


def test_a_spike_that_passes_stops_nothing(shapes, tmp_path):
    run = train(shapes, tmp_path / "run", *faulty("spike", 7, last=8))
    assert (status(run)["state"], saved_steps(run)) == ("finished", [4, 8, 12])


def test_non_finite_weights_are_never_saved(shapes, tmp_path):
    message = refusal(
        "train",
        *options(shapes, tmp_path / "run", "--optimizer.lr", 1e38, "--optimizer.weight-decay", 1e9, "--steps", 1),
    )
    assert "finite" in message
    assert saved_steps(tmp_path / "run") == []


def test_non_finite_samples_become_no_picture(shapes, tmp_path, capsys):
    run = tmp_path / "run"
    assert "non-finite samples" in refusal("train", *options(shapes, run, *faulty("nan samples"), "--preview.every", 6))
    assert "No preview at step 6" in capsys.readouterr().err
    assert "non-finite samples" in refusal("sample", run, "--trust-code", "--out", run / "samples")
    assert [path.name for path in (run / "samples").iterdir()] == ["real.png"]


def test_out_of_memory_names_the_options_and_a_smaller_batch_is_then_accepted(shapes, tmp_path):
    message = refusal("train", *options(shapes, tmp_path / "run", *faulty("memory")))
    assert "out of memory" in message and "--accumulate 2" in message
    assert status(train(shapes, tmp_path / "run", "--batch", 4))["state"] == "finished"


def test_a_failed_start_binds_neither_its_options_nor_its_images(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    refusal("train", *options(data, tmp_path / "run", *faulty("memory")))
    (data / "disc/0-0.png").unlink()
    assert status(train(data, tmp_path / "run"))["state"] == "finished"


def test_a_failure_after_the_last_step_does_not_cost_the_checkpoint_being_written(shapes, tmp_path, monkeypatch):
    write_shard = checkpoint.write_shard
    monkeypatch.setattr(checkpoint, "write_shard", lambda *arguments: time.sleep(0.5) or write_shard(*arguments))
    arguments = options(shapes, tmp_path / "run", *faulty("memory in evaluation"), "--steps", 2)
    assert "--eval.count" in refusal("train", *arguments)
    assert saved_steps(tmp_path / "run") == [2]
    imago("train", *arguments, "--eval.count", 0, "--preview.final", 0)
    assert status(tmp_path / "run")["state"] == "finished"
