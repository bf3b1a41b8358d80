"""Real launches: real ranks, over gloo."""

import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import termios
from contextlib import suppress

import psutil
import pytest

from tests.support.networks import faulty
from tests.support.runs import (
    ROOT,
    assert_same_end,
    completed,
    free_port,
    imago,
    launch_command,
    losses,
    metrics,
    options,
    refusal,
    rewind,
    saved_steps,
    started,
    status,
    train,
    wait_until,
)

pytestmark = pytest.mark.slow
LONG = "--steps", 100, "--log.every", 1, "--checkpoint.every", 50


def test_two_ranks_match_one_and_one_resumes_from_their_shards(shapes, tmp_path):
    one, two = train(shapes, tmp_path / "one", *LONG), tmp_path / "two"
    flags = "--config_file", "accelerate_config.yaml"
    result = completed(launch_command(2, *options(shapes, two, *LONG, "--accumulate", 2), flags=flags))
    assert losses(two) == pytest.approx(losses(one), rel=0.005)
    assert result.stderr.count("2 ranks") == 1
    first, second = (path.stat().st_size for path in two.glob("checkpoints/step_00000050/*.safetensors"))
    assert first == pytest.approx(second, rel=0.1)
    assert losses(train(shapes, rewind(two, 50), *LONG)) == pytest.approx(losses(one), rel=0.005)


def test_three_ranks_resume_to_the_same_bits(shapes, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    completed(launch_command(3, *options(shapes, whole), target=("-m", "trainer.train")))
    completed(launch_command(3, *options(shapes, rewind(shutil.copytree(whole, resumed), 4))))
    assert_same_end(resumed, whole)


def test_a_rank_that_raises_ends_the_job_on_both_nodes_with_its_error(shapes, tmp_path):
    run, port = tmp_path / "run", free_port()

    def node(number):
        flags = (
            "--num_machines",
            2,
            "--machine_rank",
            number,
            "--main_process_ip",
            "127.0.0.1",
            "--main_process_port",
            port,
        )
        command = launch_command(2, *options(shapes, run, *faulty("bug", 7, rank=1)), flags=flags)
        return started(command, tmp_path / f"{number}.log")

    with node(0) as first, node(1) as second:
        assert first.wait(120) != 0 and second.wait(120) != 0
    assert "ZeroDivisionError: a bug in the network" in (tmp_path / "1.log").read_text()
    assert (status(run)["state"], status(run)["error"]) == ("failed", "a bug in the network")


def test_all_ranks_skip_together_and_stop_during_a_long_preview(shapes, tmp_path):
    run = tmp_path / "run"
    more = *faulty("nan", 2, last=2, rank=1), "--preview.every", 7, "--sampling.steps", 10**6
    with started(launch_command(2, *options(shapes, run, *more)), tmp_path / "log") as job:
        wait_until(lambda: saved_steps(run) and len(metrics(run)) == 2, 60)
        assert "in use by process" in refusal("train", *options(shapes, run, *more))
        (run / "STOP").touch()
        assert job.wait(60) == 0
    assert (status(run)["state"], saved_steps(run)[-1], metrics(run)[0]["skipped_steps"]) == ("stopped", 7, 1)
    assert not (run / "STOP").exists()


@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGTERM), (2, signal.SIGINT)])
def test_a_signal_to_the_launcher_saves_the_step_reached(shapes, tmp_path, ranks, number):
    run = tmp_path / "run"
    more = "--steps", 10**6, "--checkpoint.every", 0, "--log.every", 1, "--wandb.mode", "offline"
    with started(launch_command(ranks, *options(shapes, run, *more)), tmp_path / "log") as job:
        wait_until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size)
        job.send_signal(number)
        job.wait(60)
    assert status(run)["state"] == "stopped", (tmp_path / "log").read_text()
    assert saved_steps(run)[0] - metrics(run)[-1]["step"] in (0, 1)


def test_term_to_every_process_of_a_job_saves_and_prints_no_traceback(shapes, tmp_path):
    run, more = tmp_path / "run", ("--steps", 10**6, "--checkpoint.every", 0, "--wandb.mode", "offline")
    with started([sys.executable, "-m", "trainer.train", *options(shapes, run, *more)], tmp_path / "log") as job:
        wait_until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count("\n") > 40)
        for process in [*job.children(recursive=True), job]:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert job.wait(90) == 0
    assert status(run)["state"] == "stopped" and "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("call", [6, 7])
def test_a_step_abandoned_in_its_backward_pass_is_taken_again(shapes, tmp_path, call):
    whole, run = train(shapes, tmp_path / "whole", *faulty("term", 99)), tmp_path / "run"
    assert saved_steps(train(shapes, run, *faulty("term", call, last=call))) == [4, call - 1]
    for _ in range(2):
        imago("train", "--out", run, "--trust-code")
    assert_same_end(run, whole)


def test_a_deadline_stops_the_run_and_the_same_folder_continues(shapes, trained, run):
    train(shapes, rewind(run, 4), "--stop.minutes", 1e-6)
    assert (status(run)["state"], saved_steps(run)) == ("stopped", [4])
    imago("train", "--out", run)
    assert_same_end(run, trained)


def test_a_batch_that_the_ranks_cannot_split_is_reported_once(shapes, tmp_path):
    command = launch_command(2, *options(shapes, tmp_path / "run", "--batch", 7), flags=["--quiet"])
    with started(command, tmp_path / "log") as job:
        assert job.wait(60) != 0
    assert (tmp_path / "log").read_text().count("--batch 7 cannot be split") == 1


def test_a_terminal_gets_a_bar_through_the_launcher(shapes, tmp_path):
    terminal, line = pty.openpty()
    termios.tcsetwinsize(line, (24, 100))
    command = launch_command(1, *options(shapes, tmp_path / "run", "--steps", 30))
    with subprocess.Popen(command, cwd=ROOT, stdout=line, stderr=line) as job:
        os.close(line)
        shown = b""
        with suppress(OSError):  # how a terminal says that the other side has closed
            while chunk := os.read(terminal, 4096):
                shown += chunk
    os.close(terminal)
    assert job.returncode == 0
    assert re.search(rb"Step: +\d+%.*/30 \[.*<.*loss", shown) and b"Step 30/30" not in shown


def test_without_a_compiler_it_says_so_and_trains_eagerly(shapes, trained, tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "trainer.cli", "train", *options(shapes, tmp_path / "run", "--compile")]
    assert "runs eagerly" in completed(command, env=environment).stderr
    assert_same_end(tmp_path / "run", trained)
