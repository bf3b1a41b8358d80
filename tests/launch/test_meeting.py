"""How real ranks connect. Two nodes are two network namespaces with a cable between them, which needs root."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.runs import free_port, launch_command, options, started, status, wait_until

pytestmark = pytest.mark.slow
SCRIPT = """
import os, sys, time
from datetime import timedelta
import torch
from trainer import meeting
from trainer.errors import UserError
from trainer.ranks import Ranks, disband

meeting.DEADLINE = timedelta(seconds=2)
is_main, before = os.environ["RANK"] == "0", dict(os.environ)
try:
    {}
except UserError as error:
    sys.exit(f"error: {{error}}")
"""


@pytest.fixture(autouse=True)
def no_interface(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")


def outputs(tmp_path, *lines, nodes=((), ()), addresses=("127.0.0.1",) * 2, **variables):
    """Of two ranks that run these lines."""
    command, port = [sys.executable, "-c", SCRIPT.format("\n    ".join(lines))], str(free_port())
    with ExitStack() as stack:
        ranks = []
        for rank, (enter, address) in enumerate(zip(nodes, addresses, strict=True)):
            place = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": address}
            environment = os.environ | place | {"MASTER_PORT": port} | variables
            ranks.append(stack.enter_context(started([*enter, *command], tmp_path / f"{rank}.log", env=environment)))
        for each in ranks:
            each.wait(180)
    return [(tmp_path / f"{rank}.log").read_text() for rank in (0, 1)]


def test_the_deadline_is_not_for_late_ranks_or_slow_collectives(tmp_path):
    late = "time.sleep(0 if is_main else 2 * meeting.DEADLINE.seconds)"
    steps = 'meeting.join("cpu")', "ranks = Ranks()", "both = ranks.gathered(is_main)"
    steps += ("torch.distributed.all_reduce(total := torch.ones(1))",)
    end = "disband()", "print(both, total.item(), os.environ == before)"
    for output in outputs(tmp_path, *(f"{late}; {step}" for step in steps), *end):
        assert "[True, False] 2.0 True" in output


def test_a_group_that_the_caller_has_made_is_kept(tmp_path):
    lines = 'torch.distributed.init_process_group("gloo")', 'meeting.join("cpu")', "print(Ranks().gathered(is_main))"
    for output in outputs(tmp_path, *lines, "disband()", GLOO_SOCKET_IFNAME="lo"):
        assert "[True, False]" in output


def test_the_users_interface_wins_and_is_named_when_it_fails(tmp_path):
    for output in outputs(tmp_path, 'meeting.join("cpu")', GLOO_SOCKET_IFNAME="missing0"):
        assert "over missing0. Set GLOO_SOCKET_IFNAME" in output and "Traceback" not in output


def test_a_rank_without_a_gpu_among_ranks_with_one_is_refused(tmp_path):
    for output in outputs(tmp_path, 'try: meeting.join("cuda" if is_main else "cpu")', "finally: time.sleep(2)"):
        assert "error: some ranks have a GPU and others have none" in output


def test_ranks_whose_devices_suit_different_precisions_take_fp32(tmp_path):
    lines = "from trainer.run.devices import agreed_precision, hardware", 'meeting.join("cpu")'
    lines += "hardware.has_native_bf16 = lambda _: is_main", "hardware.has_fp16_tensor_cores = lambda _: True"
    for output in outputs(
        tmp_path, *lines, 'print("took", agreed_precision("auto", False, torch.device("cpu")))', "disband()"
    ):
        assert "took fp32" in output


@pytest.fixture
def nodes(tmp_path):
    """The command that enters each. Both have another interface, which leads nowhere, before the cable."""
    with ExitStack() as stack:
        command = ["unshare", "--net", "sleep", "infinity"]
        holders = [stack.enter_context(started(command, tmp_path / "namespace.log")) for _ in range(2)]
        wait_until(lambda: all(holder.name() == "sleep" for holder in holders))
        nodes = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]

        def ip(node, *lines):
            subprocess.run([*node, "ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)

        for node in nodes:
            ip(
                node,
                "link set lo up",
                "link add spare type veth",
                "addr add 10.9.0.1/24 dev spare",
                "link set spare up",
            )
        ip(nodes[0], f"link add cable0 type veth peer name cable1 netns {holders[1].pid}")
        for number, node in enumerate(nodes):
            ip(node, f"addr add 10.1.0.{number + 1}/24 dev cable{number}", f"link set cable{number} up")
        yield nodes


# As on Debian, where a machine's own name stands for a loopback address.
MAIN_NODE = "127.0.1.1", "10.1.0.1"


@pytest.mark.slurm
def test_two_nodes_train_although_the_main_one_takes_itself_for_loopback(nodes, shapes, tmp_path):
    def node(number):
        flags = "--num_machines", 2, "--machine_rank", number, "--main_process_ip", MAIN_NODE[number]
        command = launch_command(2, *options(shapes, tmp_path / "run"), flags=(*flags, "--main_process_port", 29500))
        return started([*nodes[number], *command], tmp_path / f"{number}.log")

    with node(0) as first, node(1) as second:
        assert (first.wait(180), second.wait(180)) == (0, 0), (tmp_path / "0.log").read_text()
    assert status(tmp_path / "run")["state"] == "finished"


@pytest.mark.slurm
@pytest.mark.parametrize("interface", ["lo", "spare"])
def test_nodes_that_cannot_reach_each_other_give_up(nodes, tmp_path, interface):
    for output in outputs(
        tmp_path, 'meeting.join("cpu")', nodes=nodes, addresses=MAIN_NODE, GLOO_SOCKET_IFNAME=interface
    ):
        assert f"over {interface}. Set GLOO_SOCKET_IFNAME" in output
