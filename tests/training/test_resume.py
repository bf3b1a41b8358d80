"""A run is never lost, and never silently becomes another."""

import errno
import json
import os
import resource
import shutil
from pathlib import Path

import pytest

import trainer
from tests.support.images import write_shapes
from tests.support.runs import (
    assert_same_end,
    imago,
    losses,
    metrics,
    options,
    refusal,
    rewind,
    saved_steps,
    status,
    train,
)
from trainer.config.precedence import RECIPES
from trainer.storage.run_folder import comparable_rows
from trainer.training.trainer import Trainer

SHARD = "shard-00000-of-00001.safetensors"


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": (SHARD, lambda path: path.write_bytes(path.read_bytes()[:-100])),
    "flipped": (SHARD, flip_bit),
    "missing": (SHARD, lambda path: path.unlink()),
    "incomplete": ("manifest.json", lambda path: path.unlink()),
    "edited": ("manifest.json", lambda path: path.write_text(path.read_text().replace('"skipped": 0', '"skipped": 1'))),
}


def snapshot(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.mark.parametrize("step", [4, 8])
def test_a_moved_run_resumes_mid_epoch_to_the_same_bits(shapes, trained, run, step):
    with (rewind(run, step) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "lo')
    assert_same_end(train(shapes, run), trained)
    assert [row["step"] for row in metrics(run)] == [3, 6, 9, 12]


def test_a_kill_before_the_last_tasks_only_repeats_those(shapes, trained, run):
    lines = (rewind(run, 12) / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:-1]))
    (run / "samples" / "final.png").unlink()
    assert_same_end(train(shapes, run), trained)
    assert (run / "samples" / "final.png").read_bytes() == (trained / "samples" / "final.png").read_bytes()


def test_a_finished_run_says_so_and_is_left_alone(shapes, run, capsys):
    before = snapshot(run)
    train(shapes, run)
    assert "already finished" in capsys.readouterr().err
    assert snapshot(run) == before


def test_a_changed_recipe_does_not_alter_a_run(shapes, trained, run, tmp_path, monkeypatch):
    (tmp_path / "newer.yaml").write_text("optimizer: {beta1: 0.5}")
    monkeypatch.setitem(RECIPES, "default", tmp_path / "newer.yaml")
    assert_same_end(train(shapes, rewind(run, 4)), trained)


def test_accumulation_trains_the_same_model(shapes, trained, run):
    assert losses(train(shapes, rewind(run, 4), "--accumulate", 3)) == pytest.approx(losses(trained), rel=1e-4)


def test_watching_a_run_does_not_change_it(shapes, trained, tmp_path):
    watched = train(shapes, tmp_path / "run", "--preview.every", 2, "--preview.count", 2, "--eval.every", 5)
    assert (watched / "checkpoints/step_00000012" / SHARD).read_bytes() == (
        trained / "checkpoints/step_00000012" / SHARD
    ).read_bytes()


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_named_set_aside_and_trained_again(shapes, trained, run, kind, capsys):
    name, damage = DAMAGE[kind]
    damage(run / "checkpoints/step_00000012" / name)
    assert_same_end(train(shapes, run), trained)
    assert f"step_00000012/{name}" in capsys.readouterr().err
    assert len(list(run.glob("checkpoints/damaged/step_00000012-*/*"))) >= 1


@pytest.mark.parametrize(
    ("ruin", "cause"),
    [
        (lambda run: [flip_bit(path) for path in run.glob(f"checkpoints/*/{SHARD}")], "step_00000004"),
        (lambda run: shutil.rmtree(run / "checkpoints"), "checkpoints are gone"),
    ],
)
def test_without_a_good_checkpoint_it_does_not_start_over(shapes, run, ruin, cause):
    ruin(run)
    before = snapshot(run)
    assert all(cause in refusal("train", *options(shapes, run)) for _ in range(2))
    assert snapshot(run) == before


@pytest.mark.parametrize("file", ["status.json", "checkpoints/step_00000012/manifest.json"])
def test_a_newer_format_is_refused_by_name(shapes, run, file):
    (run / file).write_text(json.dumps(json.loads((run / file).read_text()) | {"format": 7}))
    assert "format version 7" in refusal("train", *options(shapes, run))
    assert "format version 7" in refusal("sample", run, "--out", run / "out")
    assert saved_steps(run) == [4, 8, 12]


def test_pruning_keeps_the_newest_and_the_milestones(shapes, tmp_path):
    more = "--checkpoint.every", 1, "--checkpoint.keep", 2, "--checkpoint.milestones", 5
    assert saved_steps(train(shapes, tmp_path / "run", *more)) == [5, 10, 11, 12]
    assert {path.suffix for path in tmp_path.glob("run/checkpoints/*/*")} == {".json", ".safetensors"}


def test_milestones_outlast_a_change_of_their_interval(shapes, tmp_path):
    run = train(shapes, tmp_path / "run", "--checkpoint.every", 1, "--checkpoint.keep", 2, "--checkpoint.milestones", 5)
    imago("train", "--out", run, "--steps", 16, "--checkpoint.milestones", 7)
    imago("train", "--out", run, "--steps", 20, "--checkpoint.milestones", 0)
    assert {5, 10, 14, 19, 20} <= set(saved_steps(run)) and len(saved_steps(run)) <= 7


def test_new_sampling_options_on_a_finished_run_are_kept_and_used(shapes, trained, run, capsys):
    train(shapes, run, "--sampling.steps", 5)
    assert "--sampling.steps" in capsys.readouterr().err
    assert (status(run)["state"], losses(run)) == ("finished", losses(trained))
    assert (run / "samples/final.png").read_bytes() != (trained / "samples/final.png").read_bytes()
    assert (trainer.load(run).pixels(range(2), 0) == trainer.load(trained).pixels(range(2), 0, steps=5)).all()


def test_pictures_of_steps_that_are_trained_again_are_removed(shapes, tmp_path):
    def pictures():
        return sorted(path.name for path in (run / "samples").iterdir())

    run = train(shapes, tmp_path / "run", "--preview.every", 3)
    (run / "samples/mine.png").touch()
    train(shapes, rewind(run, 8), "--preview.every", 0, "--preview.final", 0)
    assert pictures() == ["mine.png", "neighbours.png", "real.png", "step_00000003.png", "step_00000006.png"]
    train(shapes, rewind(run, 0), "--seed", 1, "--preview.final", 0, "--eval.count", 0)
    assert pictures() == ["mine.png", "real.png"] and not (run / "report.html").exists()


def test_another_eval_count_leaves_the_errors_comparable(shapes, tmp_path):
    watching = "--eval.every", 4, "--held-out", 12
    changed = rewind(train(shapes, tmp_path / "changed", *watching, "--eval.count", 1), 8)
    runs = [train(shapes, run, *watching, "--eval.count", 12) for run in (changed, tmp_path / "same")]
    errors = [{row["step"]: row["held_out_error"] for row in comparable_rows(metrics(run))} for run in runs]
    assert errors[0] == errors[1] and list(errors[0]) == [4, 8, 12]


def test_saving_by_the_clock(shapes, tmp_path):
    more = "--checkpoint.every", 0, "--checkpoint.minutes", 1e-9
    assert saved_steps(train(shapes, tmp_path / "run", *more)) == [10, 11, 12]


def test_a_full_disk_is_explained_and_loses_nothing(shapes, trained, run):
    rewind(run, 8)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        message = refusal("train", *options(shapes, run))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "disk space" in message and "step_00000008" in message
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step_00000004", "step_00000008"]
    assert status(run)["state"] == "failed"
    assert_same_end(train(shapes, run), trained)


def test_a_disk_with_no_room_for_a_new_file_still_gets_the_status(shapes, run, monkeypatch):
    def fill_disk(state, batch):
        monkeypatch.setattr(Path, "write_text", no_space)
        advance(state, batch)

    def no_space(path, *arguments, **keywords):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    advance = Trainer.advance
    monkeypatch.setattr(Trainer, "advance", fill_disk)
    assert "No space left" in refusal("train", *options(shapes, rewind(run, 8)))
    assert (status(run)["state"], status(run)["saved_step"]) == ("failed", 8) and "No space" in status(run)["error"]


def test_another_network_or_other_data_is_refused(shapes, run, tmp_path):
    before = snapshot(run)
    message = refusal("train", *options(shapes, run, "--model.widths", "16,16", "--seed", 4))
    assert "--model.widths is [32, 32], not [16, 16]" in message and "--seed is 0, not 4" in message
    other = write_shapes(tmp_path / "other", 60, seed=1)
    assert "60 of its 60 images are missing" in refusal("train", *options(other, run))
    assert snapshot(run) == before


def test_the_same_data_elsewhere_with_additions_continues_the_run(shapes, trained, run, tmp_path, capsys):
    moved = shutil.copytree(shapes, tmp_path / "moved")
    write_shapes(moved, 3, seed=2, classes=("a new class", "disc"))
    (moved / "disc/0-2.png").rename(moved / "disc/renamed.png")
    assert_same_end(train(moved, rewind(run, 4), "--checkpoint.every", 5), trained)
    assert "3 images were added" in capsys.readouterr().err


def test_a_longer_budget_keeps_the_network_and_warms_up_again(shapes, trained, run):
    imago("train", "--out", run, "--steps", 36, "--log.every", 1)
    assert metrics(run)[:4] == metrics(trained)
    rates = {row["step"]: row["learning_rate"] for row in metrics(run)}
    assert rates[12] < rates[13] < rates[14] == rates[18] == rates[3] > rates[24] > rates[36]


def test_a_folder_of_someone_elses_files_is_left_alone(shapes, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "not a run folder" in refusal("train", *options(shapes, tmp_path))
    assert snapshot(tmp_path) == {tmp_path / "config.yaml": b"mine"}


def test_a_stored_config_can_extend_its_run_across_restarts(run, tmp_path):
    command = "train", "--config", shutil.copy(run / "config.yaml", tmp_path), "--out", run, "--steps", 20
    imago(*command)
    extended = shutil.copytree(run, tmp_path / "extended")
    rewind(run, 16)
    imago(*command)
    assert_same_end(run, extended)


def test_an_edited_config_another_init_and_a_spent_budget_are_refused(shapes, trained, run):
    assert "--init is None" in refusal("train", *options(shapes, rewind(run, 8), "--init", trained))
    assert "past a budget of 6" in refusal("train", *options(shapes, run, "--steps", 6))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("seed: 0", "seed: 5"))
    assert "--seed is 0, not 5" in refusal("train", "--out", run)


def test_a_precision_that_the_new_device_lacks_is_chosen_again(run, capsys):
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("precision: fp32", "precision: fp16"))
    imago("train", "--out", rewind(run, 8))
    assert "choosing again" in capsys.readouterr().err and status(run)["state"] == "finished"
