import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.runs import losses, rewind, status, train


def test_tensorboard_shows_a_restarted_run_once(shapes, tmp_path):
    run = train(shapes, tmp_path / "run", "--log.trackers", "tensorboard")
    train(shapes, rewind(run, 4))
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("train/loss")] == [
        (step, pytest.approx(loss)) for step, loss in zip((3, 6, 9, 12), losses(run), strict=True)
    ]
    assert events.Images("samples")[-1].step == 12


@pytest.mark.slow
def test_mlflow_gets_one_run_for_all_launches(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    import mlflow

    run = train(shapes, tmp_path / "run", "--log.trackers", "mlflow", "--steps", 6)
    train(shapes, run)
    (found,) = mlflow.search_runs(search_all_experiments=True, output_format="list")
    history = mlflow.MlflowClient().get_metric_history(found.info.run_id, "train/loss")
    assert [each.value for each in sorted(history, key=lambda each: each.step)] == pytest.approx(losses(run))
    assert (found.data.params["data"], found.info.status) == ("shapes", "FINISHED")


def test_a_tracker_that_fails_does_not_end_the_run(shapes, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").touch()
    assert status(train(shapes, tmp_path / "run", "--log.trackers", "tensorboard"))["state"] == "finished"
    assert "tensorboard has failed" in capsys.readouterr().err
