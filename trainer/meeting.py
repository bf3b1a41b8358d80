"""How ranks find each other before they have a group: through the launcher's key-value store."""

import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from trainer.errors import RankError, UserError
from trainer.launcher import environment
from trainer.text import cause

DEADLINE = timedelta(seconds=30)
"""For gloo to connect ranks that have all arrived."""
INTERFACE = "GLOO_SOCKET_IFNAME"
ROUNDS = itertools.count()


def join(device_type: str) -> None:
    """Makes a launch's default group. Accelerate would too, but on any interface, and wait half an hour for it."""
    is_launched = {"RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    if dist.is_initialized() or not is_launched or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    patience = dist.default_pg_timeout
    store, index, count = next(dist.rendezvous("env://", timeout=patience))
    store = dist.PrefixStore("imago", store)
    if len(set(exchanged(store, index, count, device_type, patience))) > 1:
        raise UserError("some ranks have a GPU and others have none; give every node a GPU, or none")
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        # A node with a warm compiler cache waits here for one without, which can outlast NCCL's usual ten minutes.
        dist.init_process_group("nccl", store=store, rank=index, world_size=count, timeout=patience)
        return
    with connecting(store, index, count, patience):
        dist.init_process_group("gloo", store=store, rank=index, world_size=count, timeout=DEADLINE)
    dist.distributed_c10d._get_default_group().set_timeout(patience)


def gloo_group(patience: timedelta) -> dist.ProcessGroup:
    """A new group of all ranks, in which they wait so long for each other."""
    world = dist.distributed_c10d._get_default_group()
    with connecting(world.get_group_store(), world.rank(), world.size(), patience):
        group = dist.new_group(backend="gloo", timeout=DEADLINE)
    assert isinstance(group, dist.ProcessGroup)
    group.set_timeout(patience)
    return group


@contextmanager
def connecting(store: dist.Store, index: int, count: int, patience: timedelta) -> Iterator[None]:
    """Waits for every rank, so that the deadline inside times the network alone, and gives gloo its interface."""
    addresses = exchanged(store, index, count, own_address_towards(os.environ.get("MASTER_ADDR", "")), patience)
    interface = os.environ.get(INTERFACE) or interface_of(addresses, index)
    try:
        with environment(**{INTERFACE: interface}):
            yield
    except RuntimeError as error:
        raise RankError(
            f"rank {index} on {socket.gethostname()} cannot connect to the others over "
            f"{interface or 'its default interface'}. Set {INTERFACE} to the interface that joins the nodes (here: "
            f"{', '.join(psutil.net_if_addrs())}), and check that no firewall parts them. Gloo said: {cause(error)}"
        ) from None


def exchanged(store: dist.Store, index: int, count: int, value: str, patience: timedelta) -> list[str]:
    """Every rank's value."""
    number = next(ROUNDS)
    keys = [f"meeting/{number}/{rank}" for rank in range(count)]
    store.set(keys[index], value)
    store.wait(keys, patience)
    return [each.decode() for each in store.multi_get(keys)]


def own_address_towards(host: str) -> str:
    """Where the route to `host` leaves this machine, or "" if there is none."""
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # which sends nothing
            return probe.getsockname()[0]
    except OSError:
        return ""


def interface_of(addresses: Sequence[str], index: int) -> str | None:
    """`addresses` are the ranks' own on their routes to the main node."""
    own = addresses[index]
    if own == addresses[0]:
        # The main node's route to itself is often loopback, so it takes its route to another node.
        own = own_address_towards(next((other for other in addresses if other != own), own))
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, held in interfaces if own in [each.address for each in held]), None)
