"""Real runs on a few images, which a tiny network memorises in seconds."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import trainer
from tests.support.runs import assert_same_end, imago, metrics, rewind, saved_steps, status
from trainer.storage.copy_history import CopyHistory, records_of
from trainer.storage.run_folder import RunFolder

pytestmark = pytest.mark.slow
SMALL = "--size 4 --batch 16 --model.widths 64 --precision fp32 --sampling.steps 6 --wandb.mode disabled"
EAGER = "--optimizer.lr 0.02 --dataset.flip off"
UNPROTECTED = "--model.dropout", 0, "--diffusion.augment", 0


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (12, 4, 4, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return folder


def memorise(data, out, *more):
    imago("train", *SMALL.split(), *EAGER.split(), "--data", data, "--out", out, *more)
    return out


@pytest.fixture(scope="module")
def copier(few, tmp_path_factory):
    return memorise(few, tmp_path_factory.mktemp("copier") / "run", "--steps", 400, *UNPROTECTED)


@pytest.fixture(scope="module")
def steered(few, tmp_path_factory):
    return memorise(few, tmp_path_factory.mktemp("steered") / "run", "--steps", 400, "--checkpoint.keep", 20)


def evaluated(capsys, *arguments):
    imago("evaluate", *arguments, "--copies-only", "--count", 500, "--seed", 5, "--json")
    return json.loads(capsys.readouterr().out)


def history_of(run):
    return CopyHistory.of(RunFolder(run), RunFolder(run).read_config().sampling)


def strengths(run):
    return {row["step"]: row["regularization"] for row in metrics(run) if "regularization" in row}


def test_by_default_no_command_hands_out_a_copier(copier, tmp_path, capsys):
    default, newest = evaluated(capsys, copier), evaluated(capsys, copier, "--newest")
    assert default["copy_rate"] < 0.02 and newest["copy_rate"] > 0.1 and default["step"] < newest["step"] == 400
    chosen = f"step_{default['step']:08d}"
    for command in ("sample", "export"):
        imago(command, copier, "--out", tmp_path / command)
        said = capsys.readouterr().err
        assert chosen in said and "--newest" in said
    assert json.loads((tmp_path / "export/config.json").read_text())["step"] == default["step"]


def test_python_names_its_choice_too(copier, caplog):
    origin = trainer.load(copier).origin
    assert [record.levelname for record in caplog.records if origin in record.message] == ["WARNING"]
    assert origin != trainer.load(copier, newest=True).origin == str(copier / "checkpoints/step_00000400")


def test_it_says_so_when_every_checkpoint_copies(copier, tmp_path, capsys):
    run = shutil.copytree(copier, tmp_path / "run")
    for step in saved_steps(run)[:-2]:
        shutil.rmtree(run / f"checkpoints/step_{step:08d}")
    imago("sample", run, "--out", tmp_path / "samples")
    assert "No checkpoint of this run is known to have under 2% copies" in capsys.readouterr().err


def test_without_regularize_a_run_is_left_alone_and_gives_its_newest(few, tmp_path, capsys):
    run = memorise(few, tmp_path / "run", "--steps", 300, "--regularize", "off")
    result = evaluated(capsys, run)
    assert result["step"] == 300 and result["copy_rate"] > 0.02 and set(strengths(run).values()) == {0}


def first_signs(run):
    return next(
        step for step, record in records_of(metrics(run)).items() if record.novelty < 0.92 or record.copy_rate > 0.01
    )


def test_regularisation_waits_for_signs_of_memorising_and_then_holds_it_back(steered, copier):
    assert all(bool(strength) == (step > first_signs(steered)) for step, strength in strengths(steered).items())
    assert 5 * metrics(steered)[-1]["copy_rate"] < metrics(copier)[-1]["copy_rate"]


def test_a_steered_run_resumes_to_the_same_bits_from_the_check_that_raised_it(few, steered, tmp_path):
    raised = first_signs(steered)
    for step in (raised, min(later for later in saved_steps(steered) if later > raised)):
        run = rewind(shutil.copytree(steered, tmp_path / str(step)), step)
        assert_same_end(memorise(few, run), steered)


def test_one_much_repeated_image_is_not_handed_out_in_copies(tmp_path, capsys):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 4, 4, 3), dtype=np.uint8)
    (data := tmp_path / "data").mkdir()
    for index, image in enumerate([*pixels, *60 * [pixels[0]]]):
        Image.fromarray(image).save(data / f"{index}.png")
    run = memorise(data, tmp_path / "run", "--steps", 200, *UNPROTECTED)  # 27 passes over the others
    assert evaluated(capsys, run, "--newest")["copy_rate"] > 0.02
    assert not history_of(run).is_cleared(200)


def test_other_sampling_options_have_the_checkpoints_measured_again(few, tmp_path, capsys):
    run = memorise(few, tmp_path / "run", "--steps", 300, *UNPROTECTED, "--sampling.steps", 1)
    assert history_of(run).is_cleared(300)
    imago("train", "--out", run, "--sampling.steps", 6)
    history = history_of(run)
    assert not history.is_cleared(256) and history.records[256].copy_rate > 0.02


def test_regularisation_follows_neither_the_first_budget_nor_the_evaluations(few, steered, tmp_path):
    run = memorise(few, tmp_path / "run", "--steps", 60, "--eval.count", 0)
    assert set(strengths(run).values()) == {0}
    assert strengths(memorise(few, run, "--steps", 400))[400] > 0
    unwatched = memorise(few, tmp_path / "unwatched", "--steps", 400, "--eval.count", 0)
    assert strengths(unwatched) == strengths(steered)
    assert metrics(unwatched)[-1]["loss"] == metrics(steered)[-1]["loss"]


def test_minutes_wind_down_when_only_memorising_is_left(few, tmp_path, clock, capsys):
    run = memorise(few, tmp_path / "run", "--minutes", 60, *UNPROTECTED)
    (end,) = [row["winds_down_to"] for row in metrics(run) if "winds_down_to" in row]
    assert (status(run)["state"], status(run)["step"]) == ("finished", end) and clock.now < 600
    assert metrics(run)[-1]["learning_rate"] < 0.002
    assert "The run ends early" in capsys.readouterr().err.rpartition("Finished")[2]
    assert evaluated(capsys, run)["copy_rate"] < 0.02
    assert status(memorise(few, run, "--minutes", 60))["step"] == end
    memorise(few, rewind(run, saved_steps(run)[-2]))
    assert status(run)["step"] == RunFolder(run).read_config().steps == end
