"""--dry-run, --self-test, --profile, and the options that change only how a step is executed."""

import json
import re
import subprocess

import pytest

from tests.support.networks import faulty
from tests.support.runs import (
    ROOT,
    assert_same_end,
    imago,
    launch_command,
    losses,
    options,
    refusal,
    rewind,
    train,
)
from tests.support.warm import forked
from trainer.training.trainer import Trainer


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def figure(pattern, text):
    return float(re.search(pattern, text)[1].replace(",", ""))


def test_a_dry_run_foretells_time_and_disk_and_leaves_nothing(shapes, trained, tmp_path, capsys):
    train(shapes, tmp_path / "runs" / "new", "--dry-run", "--steps", 200, "--checkpoint.milestones", 10)
    said = capsys.readouterr().out
    assert not any(tmp_path.iterdir())
    step_seconds = figure(r"(\S+) s a step", said)
    assert figure(r"(\S+) images a second", said) == pytest.approx(12 / step_seconds, rel=0.01)
    assert 200 < 3600 * figure(r"about (\S+) hours", said) / step_seconds < 220
    one = sum(file.stat().st_size for file in trained.glob("checkpoints/step_00000012/*"))
    assert figure(r"up to (\S+) MB in 26 checkpoints", said) == pytest.approx(26 * one / 1e6, rel=0.02)
    assert re.search(r"Memory +(\d{3}\.\d MB|\d\.\d GB)", said)


def test_a_dry_run_fills_a_budget_of_minutes(shapes, tmp_path, capsys):
    imago("train", "--data", shapes, "--size", 8, "--minutes", 90, "--out", tmp_path / "run", "--dry-run")
    assert figure(r"about (\S+) hours", capsys.readouterr().out) == pytest.approx(1.5, rel=0.05)


@pytest.mark.parametrize("flag", ["--dry-run", "--self-test"])
def test_a_trial_leaves_an_existing_run_as_it_was(run, flag, capsys):
    before = contents(rewind(run, 4))
    imago("train", "--out", run, flag)
    assert "images a second" in capsys.readouterr().out
    assert contents(run) == before


def test_the_self_test_passes_on_two_ranks_and_measures_them(shapes, tmp_path):
    more = "--self-test", "--steps", 3, *faulty("slow", rank=1)
    said = forked(launch_command(2, *options(shapes, tmp_path / "run", *more))).stdout
    # Rank 1 sleeps for half a second a step, which holds both back, but not rank 0 alone.
    assert figure(r"(\S+) s a step", said) >= 0.5 and figure(r"(\d+)% efficiency", said) < 70
    assert "all 2 hold the same weights" in said and "repeated bit for bit" in said
    assert figure(r"(\S+)× as many", said) == pytest.approx(2 * figure(r"(\d+)% efficiency", said) / 100, abs=0.02)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_the_self_test_fails_when_ranks_drift_apart(shapes, tmp_path):
    command = launch_command(2, *options(shapes, tmp_path / "run", "--self-test", *faulty("drift", 3, rank=1)))
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode and "rank 0 and rank 1 disagree" in result.stderr
    assert not any(tmp_path.iterdir())


def test_the_self_test_fails_when_a_checkpoint_does_not_resume(shapes, tmp_path, monkeypatch):
    arguments = "train", *options(shapes, tmp_path / "run", "--self-test")
    assert "did not repeat" in refusal(*arguments, *faulty("unrepeatable"))
    assert "diverged" in refusal(*arguments, *faulty("nan", 3))
    monkeypatch.setattr(Trainer, "restore", lambda state, checkpoint: None)
    assert "read back another state" in refusal(*arguments)


def test_a_trial_that_is_terminated_leaves_nothing(shapes, tmp_path):
    with pytest.raises(SystemExit):
        train(shapes, tmp_path / "run", "--dry-run", *faulty("term", 2))
    assert not any(tmp_path.iterdir())


def test_a_profile_traces_its_steps_and_changes_nothing(shapes, trained, tmp_path):
    run = train(shapes, tmp_path / "run", "--profile", 3)
    (trace,) = run.glob("traces/*")
    names = [event["name"] for event in json.loads(trace.read_bytes())["traceEvents"]]
    assert names.count("aten::_foreach_sub_") == 3
    assert_same_end(run, trained)
    assert "profile" not in (run / "config.yaml").read_text()


@pytest.mark.slow
def test_compressed_gradients_train_nearly_the_same_model(shapes, trained, tmp_path):
    forked(launch_command(2, *options(shapes, tmp_path / "run", "--compress-gradients")))
    assert losses(tmp_path / "run") == pytest.approx(losses(trained), rel=0.005)
    assert losses(tmp_path / "run") != pytest.approx(losses(trained), rel=1e-6)


def test_options_that_exclude_each_other_are_refused():
    assert "only one of" in refusal("train", "--dry-run", "--profile", 2)


def test_launch_files_are_the_projects_own_and_replace_nothing(tmp_path):
    imago("launch-files", "--out", tmp_path)
    for name in ("accelerate_config.yaml", "launch/train.sbatch"):
        assert (tmp_path / name).read_bytes() == (ROOT / name).read_bytes()
    assert "exists already" in refusal("launch-files", "--out", tmp_path)
