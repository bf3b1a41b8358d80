"""Budgets in minutes, on a clock that the test winds, and budgets as config.yaml holds them."""

import json
import re
import shutil
import threading
import time
from itertools import pairwise

import pytest

from tests.support.runs import assert_same_end, imago, metrics, options, refusal, rewind, status, with_budget
from trainer.training.trainer import Trainer

pytestmark = pytest.mark.slow


def timed(shapes, out, minutes, *more):
    imago("train", *with_budget(options(shapes, out, "--checkpoint.every", 0, *more), "--minutes", minutes))
    return out


def edit(config, **values):
    text = config.read_text()
    for name, value in values.items():
        text = re.sub(rf"^{name}:.*", f"{name}: {value}", text, flags=re.MULTILINE)
    config.write_text(text)
    return config


def rates(run):
    return [row["learning_rate"] for row in metrics(run) if "learning_rate" in row]


@pytest.mark.parametrize(("share", "slowdown"), [(0.3, 3), (0.7, 2), (0.7, 0.5), (0.9, 2)])
def test_minutes_are_kept_when_the_speed_changes(shapes, tmp_path, clock, share, slowdown):
    clock.step_seconds = lambda: 0.3 * (slowdown if clock.now > 60 * share else 1)
    unwatched = "--eval.count", 0, "--preview.final", 0  # these take no time on this clock
    run = timed(
        shapes, tmp_path / "run", 1, "--regularize", "off", "--log.every", 1, "--optimizer.warmup", 0, *unwatched
    )
    assert clock.now == pytest.approx(60, rel=0.05)
    falling = rates(run)
    assert all(0 <= before - after < 0.2 * falling[0] for before, after in pairwise(falling))
    assert falling[-1] < 0.1 * falling[0]


def test_minutes_count_over_all_launches(shapes, tmp_path, clock):
    def step_seconds():
        if 20 < clock.now <= 20.5:
            (tmp_path / "run/STOP").touch()
            time.sleep(0.3)
        return 0.5 if clock.now <= 21 else 1

    clock.step_seconds = step_seconds
    assert status(timed(shapes, tmp_path / "run", 1))["state"] == "stopped"
    assert status(timed(shapes, tmp_path / "run", 1))["state"] == "finished"
    assert clock.now == pytest.approx(60, rel=0.05)
    steps = status(tmp_path / "run")["step"]
    assert status(timed(shapes, tmp_path / "run", 1))["step"] == steps
    timed(shapes, tmp_path / "run", 1.5)
    assert clock.now == pytest.approx(90, rel=0.06)


def test_the_stored_config_repeats_a_run_that_was_timed(shapes, tmp_path, clock):
    clock.step_seconds = lambda: 0.1
    run = timed(shapes, tmp_path / "timed", 0.05)
    clock.step_seconds = lambda: 5
    for _ in range(2):
        imago("train", "--config", run / "config.yaml", "--out", tmp_path / "again")
    assert status(run)["step"] > 20
    assert_same_end(tmp_path / "again", run)


def test_without_a_budget_a_fast_machine_stops_by_the_passes(shapes, tmp_path, clock, monkeypatch):
    monkeypatch.setattr("trainer.planning.length.USEFUL_PASSES", 6)
    monkeypatch.setattr("trainer.planning.length.FEWEST_STEPS", 1)
    clock.step_seconds = lambda: 0.01
    command = "train", *with_budget(options(shapes, tmp_path / "run", "--held-out", 0))
    imago(*command)
    assert (status(tmp_path / "run")["step"], rates(tmp_path / "run")[-1] < rates(tmp_path / "run")[3] / 10) == (
        30,
        True,
    )
    clock.step_seconds = lambda: 30
    imago(*command, "--minutes", 15)
    assert status(tmp_path / "run")["step"] > 50


def test_no_save_thread_outlives_its_save(shapes, tmp_path, monkeypatch):
    """While one lives, its OpenMP team slows every step."""
    advance, before, extra = Trainer.advance, set(threading.enumerate()), []

    def watched(state, batch):
        if state.step == 6:
            for thread in set(threading.enumerate()) - before:
                if thread.name.startswith("ThreadPoolExecutor"):
                    thread.join(5)
                    extra.append(thread.is_alive())
            extra.append(False)
        advance(state, batch)

    monkeypatch.setattr(Trainer, "advance", watched)
    imago("train", *options(shapes, tmp_path / "run"))
    assert extra and not any(extra)


def test_the_config_of_an_extended_run_starts_with_a_warm_up(shapes, run, tmp_path):
    imago("train", "--out", run, "--steps", 24)
    assert "warmup_from" not in (run / "config.yaml").read_text()
    imago("train", "--config", run / "config.yaml", "--out", tmp_path / "again", "--log.every", 1)
    assert rates(tmp_path / "again")[0] == rates(tmp_path / "again")[1] / 2 == rates(tmp_path / "again")[11] / 2


@pytest.mark.parametrize(("edits", "steps"), [({}, 10), ({"epochs": 3}, 14), ({"steps": 13}, 13)])
def test_an_edited_budget_wins_in_a_copy_and_in_the_run_itself(shapes, tmp_path, edits, steps):
    run = tmp_path / "run"
    imago("train", *with_budget(options(shapes, run), "--epochs", 2))
    imago("train", "--config", shutil.copy(edit(run / "config.yaml", **edits), tmp_path), "--out", tmp_path / "copy")
    imago("train", "--out", run)
    assert status(tmp_path / "copy")["step"] == status(run)["step"] == steps


def test_edited_minutes_win_over_the_steps_that_the_old_ones_came_to(shapes, tmp_path, clock):
    run = timed(shapes, tmp_path / "run", 0.2)
    clock.now = 0
    imago("train", "--config", edit(run / "config.yaml", minutes=0.5), "--out", tmp_path / "copy")
    assert clock.now == pytest.approx(30, rel=0.05)


def test_two_budgets_that_disagree_are_refused(shapes, run, tmp_path):
    (tmp_path / "old.yaml").write_text("epochs: 3\nsteps: 10")
    assert "two budgets" in refusal(
        "train", *with_budget(options(shapes, tmp_path / "new"), "--config", tmp_path / "old.yaml")
    )
    edit(rewind(run, 8) / "config.yaml", epochs=7, steps=20)
    assert "one budget" in refusal("train", "--out", run)


def test_a_manifests_config_can_replace_a_lost_one(shapes, tmp_path, clock):
    clock.step_seconds = lambda: 60
    imago("train", *with_budget(options(shapes, run := tmp_path / "run")))
    manifest = json.loads(max(run.glob("checkpoints/*/manifest.json")).read_text())
    (run / "config.yaml").write_text(json.dumps(manifest["config"]))
    imago("train", "--out", run)
    assert status(run)["step"] == manifest["step"]


def test_minutes_that_extend_a_budget_in_steps_outlast_a_kill(shapes, run, clock):
    imago("train", "--out", run, "--minutes", 0.3, "--checkpoint.keep", 50)
    imago("train", "--out", rewind(run, 12))
    assert "minutes: 0.3" in (run / "config.yaml").read_text()
