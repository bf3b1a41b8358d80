import re
import sys

import pytest
from ruamel.yaml import YAML

from tests.support.networks import faulty
from tests.support.runs import assert_same_end, completed, launch_command, metrics, options, status, wait_until

pytestmark = pytest.mark.slurm
ENDLESS = "--steps", 10**6, "--checkpoint.every", 0, "--log.every", 1


def wait_for_progress(run, beyond=0):
    file = run / "metrics.jsonl"
    wait_until(
        lambda: status(run).get("state") == "running" and file.exists() and file.read_text().count("\n") > beyond
    )


def test_a_two_node_job_that_is_warned_and_then_preempted_ends_as_if_undisturbed(cluster, shapes, tmp_path):
    run, more = tmp_path / "a run with spaces", ("--steps", 600, "--checkpoint.every", 0, "--log.every", 1)
    job = cluster.submit("--nodes=2", options(shapes, run, *more))

    wait_for_progress(run)
    cluster.run("scancel", "--batch", "--signal=USR1", job)  # what SLURM sends before the time limit
    cluster.wait_for(job, "PENDING")
    warned = status(run)
    cluster.hurry(job)

    wait_for_progress(run, warned["saved_step"])
    cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    cluster.wait_for(job, "PENDING")
    preempted = status(run)
    cluster.hurry(job)

    assert cluster.wait_for(job, "COMPLETED")["Restarts"] == "2"
    assert warned["state"] == preempted["state"] == "stopped"
    assert 0 < warned["saved_step"] < preempted["saved_step"] < 600
    completed(launch_command(2, *options(shapes, tmp_path / "undisturbed", *more)))
    assert_same_end(run, tmp_path / "undisturbed")


def test_a_preemption_with_a_grace_time_requeues_too(cluster, shapes, tmp_path):
    job = cluster.submit("--partition=graceful --cpus-per-task=2", options(shapes, tmp_path / "run", *ENDLESS))
    wait_for_progress(tmp_path / "run")
    cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    cluster.wait_for(job, "PENDING")
    cluster.run("scancel", job)
    assert status(tmp_path / "run")["state"] == "stopped"


def test_a_failure_is_not_requeued(cluster, shapes, tmp_path):
    job = cluster.submit("--nodes=2", options(shapes, tmp_path / "run", *faulty("bug", 3, rank=1)))
    assert cluster.wait_for(job, "FAILED")["Restarts"] == "0"
    assert status(tmp_path / "run")["state"] == "failed" and "a bug in the network" in cluster.log(job)


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, shapes, tmp_path):
    job = cluster.submit("--nodes=1", options(shapes, tmp_path / "run", *ENDLESS))
    wait_for_progress(tmp_path / "run")
    cluster.run("scancel", job)
    wait_until(lambda: not cluster.run("squeue", "-h"), 60, 0.5)
    assert (cluster.job(job)["JobState"], cluster.job(job)["Restarts"]) == ("CANCELLED", "0")
    assert status(tmp_path / "run")["saved_step"] >= metrics(tmp_path / "run")[-1]["step"]


def test_the_self_test_runs_on_two_nodes_and_a_warning_does_not_requeue_it(cluster, shapes, tmp_path):
    (file := cluster.home / "self-test.yaml").write_text("self_test: true\n")
    job = cluster.submit("--nodes=2", options(shapes, tmp_path / "run", "--config", file))
    wait_until((tmp_path / "run").exists)
    cluster.run("scancel", "--batch", "--signal=USR1", job)
    assert cluster.wait_for(job, "COMPLETED")["Restarts"] == "0"
    assert "second has no GPU, so it runs one CPU rank" in cluster.log(job)
    assert "all 2 hold the same weights" in cluster.log(job) and not any(tmp_path.iterdir())


def test_an_array_is_a_sweep(cluster, shapes, tmp_path):
    cluster.submit("--array=0-1", options(shapes, tmp_path, "--optimizer.lr", "sweep=1e-3,2e-3", "--seed", "1%a"))
    wait_until(lambda: not cluster.run("squeue", "-h"), 180, 0.5)
    configs = [YAML().load(tmp_path / f"task-{task}/config.yaml") for task in (0, 1)]
    assert [(config["optimizer"]["lr"], config["seed"]) for config in configs] == [(1e-3, 10), (2e-3, 11)]
    assert [status(tmp_path / f"task-{task}")["state"] for task in (0, 1)] == ["finished"] * 2


def test_a_warned_task_of_an_array_requeues_itself_alone(cluster, shapes, tmp_path):
    job = cluster.submit("--array=0-1", options(shapes, tmp_path, *ENDLESS, "--dry-run", "off"))
    try:
        for task in (0, 1):
            wait_for_progress(tmp_path / f"task-{task}")
        sibling, warned = f"{job}_0", f"{job}_1"
        assert cluster.job(warned)["JobId"] == job  # the task whose id also names the whole array
        cluster.run("scancel", "--batch", "--signal=USR1", warned)
        assert cluster.wait_for(warned, "PENDING")["Restarts"] == "1"
        assert (cluster.job(sibling)["JobState"], cluster.job(sibling)["Restarts"]) == ("RUNNING", "0")
    finally:
        cluster.run("scancel", job)
        wait_until(lambda: not cluster.run("squeue", "-h"), 60, 0.5)


def test_each_node_counts_its_own_gpus_and_a_saved_config_plays_no_part(cluster, shapes, tmp_path):
    (saved := tmp_path / "accelerate/default_config.yaml").parent.mkdir()
    saved.write_text("distributed_type: MULTI_GPU\ngpu_ids: '7'\nmixed_precision: fp16\nnum_processes: 8\n")
    network = "--model.target", "tests.support.networks:Reporting"
    flags = "--partition=gpu --nodes=2 --gpus=3"
    job = cluster.submit(flags, options(shapes, tmp_path / "run", *network, "--steps", 2), HF_HOME=tmp_path)
    cluster.wait_for(job, "COMPLETED")
    assert "3 ranks" in cluster.log(job) and status(tmp_path / "run")["state"] == "finished"
    reports = set(
        re.findall(r"rank (\d) sees the GPUs '(\S*)' and compiles into \S*/imago-compiled/(\S+)", cluster.log(job))
    )
    assert reports == {("0", "0,1", "node-large"), ("1", "0,1", "node-large"), ("2", "0", "node-small")}


@pytest.mark.parametrize(
    ("flags", "count", "message"),
    [
        ("--partition=gpu --gpus=2", "echo 2", "--batch 7 cannot be split evenly over 2 ranks"),
        ("--partition=gpu --gpus=2", "echo 0", "error: cannot count any GPU on large"),
        ("--nodelist=first", "false", "error: cannot count any GPU on first"),
    ],
)
def test_torch_counts_the_gpus_where_slurm_does_not(cluster, shapes, tmp_path, flags, count, message):
    (silence := tmp_path / "silence").write_text("unset SLURM_GPUS_ON_NODE\n")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/bash\n[[ $* == *device_count* ]] && {{ {count}; exit; }}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    job = cluster.submit(flags, options(shapes, tmp_path / "run", "--batch", 7), IMAGO_PYTHON=python, BASH_ENV=silence)
    cluster.wait_for(job, "FAILED")
    assert message in cluster.log(job)
