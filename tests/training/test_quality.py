"""KID and recall during training, and the time that they may take."""

import json
import shutil
import signal
from dataclasses import replace

import pytest
import torch.nn.functional as F

from tests.config.test_options import h100s, workload
from tests.support.runs import assert_same_end, imago, metrics, rewind, saved_steps, status, train
from trainer.config.precedence import new_config
from trainer.evaluation import features
from trainer.planning import pacing
from trainer.planning.derive import derived
from trainer.planning.sizing import step_seconds
from trainer.storage.run_folder import RunFolder
from trainer.tracking.wandb_content import summary_of, titled
from trainer.training.callbacks import quality

SCORED = "--eval.quality", 16, "--eval.every", 4


def thumbnails(images):
    return F.adaptive_avg_pool2d(images / 255, 2).flatten(1)


@pytest.fixture
def network(monkeypatch):
    def use(embed=thumbnails):
        monkeypatch.setattr(quality, "dinov2", lambda *_: features.FeatureNetwork("", "", embed, batch=4))

    use()
    return use


def kids(run):
    return {row["step"]: row["kid"] for row in metrics(run) if "kid" in row}


def test_scores_reach_the_report_and_wandb_and_leave_the_training_alone(shapes, trained, tmp_path, network):
    run = train(shapes, tmp_path / "run", *SCORED)
    assert list(kids(run)) == [4, 8, 12] and metrics(run)[-1]["loss"] == metrics(trained)[-1]["loss"]
    assert (
        "KID of the samples" in (run / "report.html").read_text()
        and "KID of" not in (trained / "report.html").read_text()
    )
    sent = titled(metrics(run)[-1], RunFolder(run).read_config())
    assert {"eval/kid", "eval/recall", "eval/copy_rate_of_disc"} < set(sent)
    assert all(isinstance(value, int | float) for value in sent.values())
    assert summary_of(metrics(run))["best_kid"] == min(kids(run).values())
    assert_same_end(train(shapes, rewind(shutil.copytree(run, tmp_path / "resumed"), 4), *SCORED), run)


def test_the_checkpoint_of_lowest_kid_is_kept_and_is_best(shapes, tmp_path, network):
    run = train(shapes, tmp_path / "run", *SCORED)
    RunFolder(run).write_metrics(row | {"kid": -1} if row["step"] == 4 else row for row in metrics(run))
    train(shapes, run, "--steps", 24)
    imago("export", run, "--best", "--out", tmp_path / "best")
    assert json.loads((tmp_path / "best/config.json").read_text())["step"] == saved_steps(run)[0] == 4
    train(shapes, run, "--steps", 24, "--sampling.steps", 3)  # scores of other samples would not compare
    assert kids(run)[4] > -1


def test_a_finished_run_can_be_scored_afterwards_for_a_verdict(shapes, tmp_path, network, capsys):
    run = train(shapes, tmp_path / "run", "--eval.every", 4)
    assert "with --eval.quality 128 scores" in capsys.readouterr().err
    assert list(kids(train(shapes, run, *SCORED))) == [4, 8, 12]
    assert "at step 4 to" in capsys.readouterr().err


def test_term_interrupts_the_features(shapes, tmp_path, network):
    calls = []

    def embed(images):
        calls.append(signal.raise_signal(signal.SIGTERM))
        return thumbnails(images)

    network(embed)
    run = train(shapes, tmp_path / "run", *SCORED)
    assert (len(calls), status(run)["state"], saved_steps(run), kids(run)) == (1, "stopped", [4], {})
    network()
    assert list(kids(train(shapes, run, *SCORED))) == [4, 8, 12]


def test_without_the_network_it_is_sought_once_and_the_verdict_cannot_tell(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(features, "DINOV2", str(tmp_path / "missing"))
    assert kids(train(shapes, tmp_path / "run", *SCORED)) == {}
    said = capsys.readouterr().err
    assert said.count("cannot load DINOv2") == 1 and "cannot tell whether a longer run would help" in said


def test_a_run_that_can_afford_it_is_scored_unasked(shapes, tmp_path, network, monkeypatch):
    monkeypatch.setattr(pacing, "QUALITY_SHARE", 1e9)
    monkeypatch.setattr(pacing, "QUALITY_PLANS", [(16, 1)])
    assert list(kids(train(shapes, tmp_path / "run", "--eval.every", 6))) == [6, 12]
    assert kids(train(shapes, tmp_path / "off", "--eval.quality", 0)) == {}


@pytest.mark.parametrize("machine", [workload(side=32), h100s(200, 1), h100s(200, 8), h100s(10**6, 1), h100s(10**6, 8)])
@pytest.mark.parametrize("minutes", [0.5, 3, 15, 150])
def test_scores_keep_to_their_share_and_a_long_run_has_enough_for_a_verdict(machine, minutes):
    machine = replace(machine, classes=3)
    plan = derived(new_config({"data": "photos", "size": machine.shape[1], "minutes": minutes}), machine)
    steps = pacing.steps_in_time(plan, machine, step_seconds(plan, machine))
    plan = pacing.with_intervals(plan.updated({"steps": steps}), machine)
    spent = pacing.remaining_quality_cost(plan, machine, steps, since=0) / pacing.step_cost(plan, machine)
    assert spent <= pacing.QUALITY_SHARE * steps and (minutes > 0.5 or spent == 0)
    if minutes >= 15:
        assert any(0.3 <= step / steps <= 0.8 for step in pacing.quality_steps(plan, machine, steps))
