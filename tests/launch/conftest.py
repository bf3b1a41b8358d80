"""A real SLURM cluster of four nodes, in a network namespace of its own. It needs root."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.runs import ROOT, started, wait_until

CONFIG = """
ClusterName=imago
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
SlurmdSpoolDir={home}/spool-%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
GresTypes=gpu
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=first NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=second NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=2
NodeName=large NodeHostname={host} NodeAddr=127.0.0.1 Port=17003 CPUs=2 Gres=gpu:2
NodeName=small NodeHostname={host} NodeAddr=127.0.0.1 Port=17004 CPUs=2 Gres=gpu:1
PartitionName=DEFAULT OverSubscribe=EXCLUSIVE
PartitionName=gpu Nodes=large,small
PartitionName=normal Nodes=first,second Default=YES PriorityTier=1
PartitionName=graceful Nodes=first,second PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=first,second PriorityTier=2
"""
# SLURM hands out any device file as a GPU. torch sees none, so their ranks run on the CPU.
GPUS = """
NodeName=large Name=gpu File={home}/gpu[0-1]
NodeName=small Name=gpu File={home}/gpu2
"""


class Cluster:
    def __init__(self, home, namespace):
        self.home = home
        self.enter = ["nsenter", f"--net=/proc/{namespace}/ns/net"]
        self.environment = os.environ | {"SLURM_CONF": str(home / "slurm.conf"), "IMAGO_PYTHON": sys.executable}
        del self.environment["GLOO_SOCKET_IFNAME"]

    def run(self, *command, check=True):
        command = [*self.enter, *map(str, command)]
        result = subprocess.run(command, env=self.environment, cwd=ROOT, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout.strip()

    def submit(self, flags, options, **variables):
        output, exported = f"--output={self.home}/job-%j.log", [f"{name}={value}" for name, value in variables.items()]
        return self.run(
            "env", *exported, "sbatch", "--parsable", output, *flags.split(), "launch/train.sbatch", *options
        )

    def job(self, number):
        return dict(
            field.split("=", 1) for field in self.run("scontrol", "show", "job", number).split() if "=" in field
        )

    def log(self, number):
        return (self.home / f"job-{number}.log").read_text()

    def wait_for(self, number, *states):
        wait_until(lambda: self.job(number)["JobState"] in (*states, "COMPLETED", "FAILED", "CANCELLED"), 180, 0.5)
        job = self.job(number)
        assert job["JobState"] in states, self.log(number)
        return job

    def hurry(self, number):
        """A requeued job would otherwise wait for two minutes."""
        time.sleep(5)  # a node refuses a job that starts within moments of its last attempt's end
        self.run("scontrol", "update", f"jobid={number}", "StartTime=now")


@pytest.fixture(scope="session")
def cluster():
    # Not under pytest's folder: munge wants a short path that everyone may traverse.
    with tempfile.TemporaryDirectory() as folder, ExitStack() as daemons:
        home = Path(folder)
        home.chmod(0o755)
        (home / "slurm.conf").write_text(CONFIG.format(home=home, host=socket.gethostname().split(".")[0]))
        (home / "gres.conf").write_text(GPUS.format(home=home))
        for number in range(3):
            (home / f"gpu{number}").symlink_to(os.devnull)
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        holder = daemons.enter_context(started(["unshare", "--net", "sleep", "infinity"], home / "namespace.log"))
        wait_until(lambda: holder.name() == "sleep")
        cluster = Cluster(home, holder.pid)
        cluster.run("ip", "link", "set", "lo", "up")
        cluster.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")

        def start(name, *command):
            daemons.enter_context(started([*cluster.enter, *command], home / f"{name}.log", env=cluster.environment))

        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munge", "munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_until((home / "munge.socket").exists)
        start("controller", "slurmctld", "-D")
        for node in ("first", "second", "large", "small"):
            start(node, "slurmd", "-D", "-N", node)
        wait_until(lambda: cluster.run("sinfo", "-h", "-o", "%t", check=False) == "idle", 60, 0.5)
        yield cluster
        cluster.run("scancel", "--user", "root", "--signal", "KILL", "--full", check=False)
