"""The real W&B client, against a file and against a server on loopback."""

import os
import signal
import sys

import pytest

from tests.support.runs import completed, metrics, options, rewind, saved_steps, started, status, wait_until
from tests.support.wandb_server import API_KEY, WandbServer, as_dict, read_records


@pytest.fixture
def server():
    with WandbServer() as server:
        yield server
        server.shutdown()


def command(shapes, run, *more):
    return [sys.executable, "-m", "trainer.cli", "train", *options(shapes, run, "--wandb.mode", "auto", *more)]


def logged_losses(rows):
    return [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]


def own_losses(run):
    return [(row["step"], row["loss"]) for row in metrics(run) if "loss" in row]


def test_without_a_login_it_records_offline(shapes, tmp_path):
    run = tmp_path / "a run"
    completed(command(shapes, run, "--preview.every", 6, "--wandb.artifact"))
    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    records = list(read_records(file))
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    config = {key: value for record in records for key, value in as_dict(record.config.update).items()}
    summary = {key: value for record in records for key, value in as_dict(record.summary.update).items()}
    assert logged_losses(rows) == own_losses(run)
    assert {"train/learning_rate", "train/grad_norm", "speed/images_per_second", "eval/copy_rate"} < set(rows[-1])
    assert [row["step"] for row in rows if "samples/grid.path" in row] == [6, 12]
    assert (config["batch"], config["model"]["widths"], summary["eval/best_step"]) == (12, [32, 32], 12)
    assert {path.name.split("_")[0] for path in file.parent.glob("files/media/*/samples/*")} == {
        *("grid", "final", "trajectory", "animation")
    }
    assert config["data"] == "shapes"
    (artifact,) = (record.artifact for record in records if record.HasField("artifact"))
    assert {"model.safetensors", "config.json", "README.md"} < {entry.path for entry in artifact.manifest.contents}


def test_the_printed_sync_command_uploads_an_offline_run(shapes, tmp_path, server):
    run = tmp_path / "a run"
    output = completed(command(shapes, run)).stderr
    sync = output[output.index("wandb sync") :].splitlines()[0]
    completed(["bash", "-c", f"cd {tmp_path} && {sys.executable} -m {sync}"], env=os.environ | server.environment)
    assert logged_losses(server.history[status(run)["wandb_id"]]) == own_losses(run)


def test_online_restarts_make_one_run_with_every_row_once(shapes, tmp_path, server):
    run, environment = tmp_path / "run", os.environ | server.environment
    training = command(shapes, run, "--steps", 150, "--checkpoint.every", 20, "--wandb.upload-data")
    with started(training, tmp_path / "log", env=environment) as job:
        wait_until(lambda: saved_steps(run))
        for process in [job, *job.children(recursive=True)]:
            process.send_signal(signal.SIGKILL)
    completed(training, env=environment)
    rewind(run, 140)
    output = completed(training, env=environment).stderr
    (rows,) = server.history.values()
    assert logged_losses(rows) == own_losses(run)
    assert any("samples/neighbours" in name for name in server.uploads)
    assert API_KEY not in output
    assert [path for path in run.rglob("*") if path.is_file() and API_KEY.encode() in path.read_bytes()] == []


def test_a_server_that_is_down_does_not_stop_training(shapes, tmp_path, server):
    server.is_failing = True
    output = completed(command(shapes, tmp_path / "run"), env=os.environ | server.environment).stderr
    assert "recording offline" in output
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    rows = [as_dict(record.history.item) for record in read_records(file) if record.HasField("history")]
    assert logged_losses(rows) == own_losses(tmp_path / "run")


def test_a_client_that_dies_mid_run_does_not_stop_training(shapes, tmp_path, server):
    run = tmp_path / "run"
    with started(command(shapes, run, "--steps", 10**6), tmp_path / "log", env=os.environ | server.environment) as job:
        wait_until(lambda: "W&B: " in (tmp_path / "log").read_text())
        for service in job.children(recursive=True):
            service.kill()
        reached = status(run).get("saved_step", 0)
        wait_until(lambda: status(run).get("saved_step", 0) > reached + 20)
        job.terminate()
        assert job.wait(60) == 0
    assert status(run)["state"] == "stopped"
