"""The real W&B client, `wandb sync` and `wandb agent`, against a server on loopback."""

import getpass
import json
import os
import re
import shlex
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from ruamel.yaml import YAML

from tests.support.runs import (
    NETWORK,
    ROOT,
    TINY,
    completed,
    free_port,
    metrics,
    options,
    rewind,
    saved_steps,
    started,
    status,
    train,
    wait_until,
)
from tests.support.wandb_server import API_KEY, WandbServer, as_dict, read_records
from tests.support.warm import forked

pytestmark = pytest.mark.slow
OFFLINE = "--wandb.mode", "offline"
LONG = "--steps", 150, "--checkpoint.every", 20, "--preview.every", 30


@pytest.fixture
def server(monkeypatch):
    """Whatever the test starts is logged in to it."""
    with WandbServer() as server:
        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
        for name, value in (server.environment | path).items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


def command(shapes, run, *more):
    return [sys.executable, "-m", "trainer.cli", "train", *options(shapes, run, "--wandb.mode", "auto", *more)]


def shell(line, folder):
    return completed(["bash", "-c", f"cd {shlex.quote(str(folder))} && {line}"])


def run_printed_command(output):
    (line,) = set(re.findall("imago sync .*", output))
    return shell(line, "/")


def kill_after_a_save(training, run, ready=lambda: True):
    saved = max(saved_steps(run), default=0)
    with started(training, run.parent / "log") as job:
        wait_until(lambda: ready() and max(saved_steps(run), default=0) > saved)
        for process in [job, *job.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def logged_losses(rows):
    return [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]


def own_losses(run):
    return [(row["step"], row["loss"]) for row in metrics(run) if "loss" in row]


def assert_mirrored(server, run, project="team/imago"):
    """Every row is there once, and every preview with it."""
    remote = server.runs[f"{project}/{status(run)['wandb_id']}"]
    rows = sorted(remote.history, key=lambda row: row["step"])
    assert [row["step"] for row in rows] == [row["step"] for row in metrics(run)]
    assert logged_losses(rows) == own_losses(run)
    grids = [remote.files.get(row["samples/grid"]["path"]) for row in rows if "samples/grid" in row]
    assert grids == [path.read_bytes() for path in sorted(run.glob("samples/step_*.png"))] != []
    assert remote.summary["step"] == remote.config["steps"] == status(run)["step"]
    assert "eval/verdict" in remote.summary
    return remote


def assert_nothing_private(server, tmp_path):
    folders = [re.escape(str(folder)) for folder in (ROOT, tmp_path.parent, sys.prefix, Path.home())]
    # In quotes, because a short name could be part of a word, or of a picture's bytes.
    names = [rf'"{re.escape(name)}\\?"' for name in (socket.gethostname(), getpass.getuser())]
    pattern = f".{{0,80}}(?:{'|'.join(folders + names)}).{{0,80}}".encode()
    found = re.findall(pattern, b"\n".join(server.received))
    assert not found, b"\n".join(found).decode(errors="replace")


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


def test_wandb_sync_joins_offline_attempts(shapes, tmp_path, server):
    run = tmp_path / "run"
    forked(command(shapes, run, *OFFLINE, "--preview.every", 6))
    kill_after_a_save(command(shapes, run, *OFFLINE, *LONG), run, lambda: len(list(run.glob("wandb/**/grid_*"))) > 2)
    output = forked(command(shapes, run, *OFFLINE, *LONG)).stderr
    assert server.received == []
    shell("WANDB_PROGRAM=imago wandb sync run/wandb/offline-run-*", tmp_path)
    assert_mirrored(server, run)
    run_printed_command(output)
    assert_mirrored(server, run)
    assert_nothing_private(server, tmp_path)


def test_the_printed_command_completes_a_mix_of_online_and_offline_attempts(shapes, tmp_path, server, monkeypatch):
    run, endless = tmp_path / "a 'run' $HOME", ("--steps", 10**6, "--checkpoint.every", 20, "--log.every", 20)
    monkeypatch.setenv("WANDB__FILE_STREAM_TRANSMIT_INTERVAL", "0.1")
    forked(command(shapes, run, *OFFLINE))

    def has_sent_new_rows():
        return any(row["step"] > 12 for remote in list(server.runs.values()) for row in remote.history)

    kill_after_a_save(command(shapes, run, *endless), run, has_sent_new_rows)
    (lines,) = (remote.streams["wandb-history.jsonl"] for remote in server.runs.values())
    if json.loads(lines[max(lines)])["step"] > max(saved_steps(run)):
        del lines[max(lines)]  # the kill can fall between a row and its checkpoint, which has a test of its own
    steps = metrics(run)[-1]["step"] + 40
    output = forked(command(shapes, run, *OFFLINE, "--steps", steps, "--wandb.artifact")).stderr
    for _ in range(2):
        assert status(run)["wandb_id"] in run_printed_command(output).stdout
        assert_mirrored(server, run)
    shell("wandb sync wandb/offline-run-*", run)
    assert_mirrored(server, run)
    assert len(server.runs) == 1 and "model.safetensors" in server.artifact_files
    assert_nothing_private(server, tmp_path)


def test_sync_restores_the_rows_that_attempts_of_release_0_1_overwrote(run, tmp_path, server):
    script = """if True:
        import json, sys, wandb
        for rows in json.loads(sys.argv[2]):
            with wandb.init(project="imago", id=sys.argv[1], mode="offline") as attempt:
                for step, loss in rows:
                    attempt.log({"step": step, "train/loss": loss})
    """
    attempts = json.dumps([own_losses(run)[:2], own_losses(run)[2:3]])
    shell(shlex.join([sys.executable, "-c", script, status(run)["wandb_id"], attempts]), run)
    shell("wandb sync wandb/offline-run-*", run)
    (remote,) = server.runs.values()
    assert [row["step"] for row in remote.history] == [9, 6]
    shell("imago sync .", run)
    assert sorted(logged_losses(remote.history)) == own_losses(run)
    assert remote.summary["step"] == 12


@pytest.mark.parametrize(("part", "code"), [("file_stream", 503), ("file_stream", 400), ("/upload/", 403)])
def test_the_printed_command_sends_what_an_outage_lost(shapes, tmp_path, server, monkeypatch, part, code):
    run = tmp_path / "run"
    with monkeypatch.context() as outage:
        outage.setitem(server.failures, part, code)
        outage.setenv("WANDB_FINISH_TIMEOUT", "5")
        output = forked(command(shapes, run)).stderr
    assert "Traceback" not in output
    run_printed_command(output)
    assert_mirrored(server, run)


def test_the_command_is_printed_before_a_launcher_would_cut_the_wait_short(shapes, tmp_path, server):
    run, log = tmp_path / "run", tmp_path / "log"
    server.failures["file_stream"] = 503
    with started(command(shapes, run), log):
        wait_until(lambda: "imago sync" in log.read_text())
    assert "does not have" not in log.read_text()
    server.failures.clear()
    run_printed_command(log.read_text())
    assert_mirrored(server, run)


def test_steps_that_are_trained_again_another_way_are_sent_again(shapes, tmp_path, server):
    run = tmp_path / "run"
    forked(command(shapes, run))
    abandoned = own_losses(run)
    forked(command(shapes, rewind(run, 4), "--steps", 24))
    shell("imago sync .", run)
    (remote,) = server.runs.values()
    assert abandoned[-1] not in own_losses(run)
    assert dict(logged_losses(remote.history)) == dict(own_losses(run))
    assert [row["step"] for row in remote.history].count(3) == 1 and len(remote.history) <= 2 * len(metrics(run))


def test_a_finished_run_that_is_drawn_again_shows_its_new_pictures(shapes, tmp_path, server):
    run, finals = tmp_path / "run", []
    for steps in (2, 5):
        forked(command(shapes, run, "--sampling.steps", steps))
        finals.append((run / "samples/final.png").read_bytes())
    shell("imago sync .", run)
    (remote,) = server.runs.values()
    assert [remote.files[row["samples/final"]["path"]] for row in remote.history if "samples/final" in row] == finals
    assert finals[0] != finals[1]


def test_sync_sends_a_run_that_trained_without_wandb(shapes, tmp_path, server):
    run = train(shapes, tmp_path / "run", "--eval.every", 6, "--wandb.upload-data")
    rows = [row | {"regularization": 0.5, "novelty": 0.25, "basis": "local"} for row in metrics(run)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shell("imago sync run --wandb.project mine", tmp_path)
    history = assert_mirrored(server, run, "team/mine").history
    assert [row["step"] for row in history if "eval/train_error" in row] == [6, 12]
    assert [row["step"] for row in history if "samples/neighbours" in row] == [12]
    assert (history[0]["train/regularization"], history[0]["eval/novelty"]) == (0.5, 0.25)
    assert b"basis" not in b"".join(server.received)


def test_online_restarts_make_one_run_with_every_row_once(shapes, tmp_path, server, monkeypatch):
    run = tmp_path / "run"
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("WANDB_RUN_ID", "left-over")
    training = command(shapes, run, *LONG, "--wandb.upload-data", "--wandb.artifact")
    kill_after_a_save(training, run)
    forked(training)
    rewind(run, 140)
    output = forked(training).stderr
    assert any("samples/neighbours" in name for name in assert_mirrored(server, run).files)
    assert len(server.runs) == 1 and "model.safetensors" in server.artifact_files
    assert "does not have" not in output and API_KEY not in output
    assert [path for path in run.rglob("*") if path.is_file() and API_KEY.encode() in path.read_bytes()] == []
    assert_nothing_private(server, tmp_path)


def test_the_users_settings_hold_and_a_run_stays_in_its_project(shapes, tmp_path, server):
    run = tmp_path / "run"
    shell("wandb disabled", tmp_path)
    output = shell(shlex.join(command(shapes, run)), tmp_path).stderr
    assert "imago sync" not in output and not (run / "wandb").exists() and server.received == []

    (tmp_path / "wandb/settings").write_text("[default]\nmode=offline\nproject=mine\nentity=lab\nrun_name=named\n")
    shell(shlex.join(command(shapes, run, "--steps", 15)), tmp_path)
    assert server.received == []
    forked(command(shapes, run, "--steps", 18))  # from a folder without those settings
    assert assert_mirrored(server, run, "lab/mine").fields["displayName"] == "named"
    assert len(server.runs) == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_documented_sweep_gives_each_run_a_folder(shapes, tmp_path, server, ranks):
    page = (ROOT / "docs/wandb.md").read_text()
    sweep, *_, several = map(YAML(typ="safe").load, re.findall(r"^```yaml\n(.*?)^```", page, re.M | re.S))
    words = [str(word) for word in (sweep if ranks == 1 else several)["command"]]
    words[words.index("--minutes") : words.index("--minutes") + 2] = [*TINY.split(), *NETWORK.split()]
    if ranks > 1:
        words[2:2] = "--main_process_port", str(free_port())
    (tmp_path / "photos").symlink_to(shapes)
    YAML().dump(sweep | {"command": [*words, "--wandb.mode", "auto", "--wandb.project", "no"]}, tmp_path / "sweep.yaml")
    create, agent = re.findall("^wandb (?:sweep|agent) .*", page, re.M)
    shell(create, tmp_path)
    shell(re.sub(r"--count \d+", "--count 2", agent).replace("ENTITY", "team").replace("SWEEP_ID", "sweep1"), tmp_path)

    assert len(server.runs) == 2
    for trial, rate in zip(server.trials, sweep["parameters"]["optimizer.lr"]["values"][:2], strict=True):
        run = tmp_path / ("runs/photos-default-8" if ranks == 1 else "runs/tuning") / f"sweep-{trial}"
        remote = assert_mirrored(server, run)
        assert status(run)["wandb_id"] == trial and remote.fields["sweep"] == "sweep1"
        assert remote.config["optimizer"]["lr"] == rate and sweep["metric"]["name"] in remote.summary
        assert len(list(run.glob("checkpoints/step_00000012/shard-*"))) == ranks


def test_a_server_that_is_down_does_not_stop_training(shapes, tmp_path, server, monkeypatch):
    with monkeypatch.context() as outage:
        outage.setitem(server.failures, "/", 503)
        outage.setenv("WANDB_INIT_TIMEOUT", "2")
        output = forked(command(shapes, tmp_path / "run")).stderr
        assert "recording offline" in output
        assert "cannot upload" in shell("! imago sync run", tmp_path).stderr
    shell("wandb sync run/wandb/offline-run-*", tmp_path)
    assert_mirrored(server, tmp_path / "run")


def test_a_client_that_dies_mid_run_does_not_stop_training(shapes, tmp_path, server):
    run = tmp_path / "run"
    with started(command(shapes, run, "--steps", 10**6), tmp_path / "log") as job:
        wait_until(lambda: "W&B: " in (tmp_path / "log").read_text())
        assert "still training" in shell("! imago sync run", tmp_path).stderr
        for service in job.children(recursive=True):
            service.kill()
        reached = status(run).get("saved_step", 0)
        wait_until(lambda: status(run).get("saved_step", 0) > reached + 20)
        job.terminate()
        assert job.wait(60) == 0
    assert status(run)["state"] == "stopped"
    assert "imago sync" in (tmp_path / "log").read_text()
