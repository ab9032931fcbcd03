"""How the ranks of a job meet, before they can use a collective.

Through the launcher's key-value store, they check that they have fit devices, and choose the
network interface on which to connect.
"""

import ipaddress
import json
import os
import platform
import socket
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from t2i_dist.errors import SharedError
from t2i_dist.runtime import gpus, hardware

LOOPBACK = "127.0.0.1"


class Member(NamedTuple):
    """What a rank tells the others about itself."""

    host: str
    address: str | None  # from which it reaches the master; None if that is on the same node
    gpu: str | None  # its UUID
    problem: str | None


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def open_store() -> tuple[dist.Store, int, int]:
    """The job's store, this rank's number, and how many ranks there are."""
    if launched_ranks() == 1:
        # DeepSpeed needs a group even when alone, and this one listens on no outside address.
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        if name := _interface(LOOPBACK):
            os.environ["GLOO_SOCKET_IFNAME"] = name
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://"))
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        # torchrun keeps its store over a restart, with the dead ranks' addresses in it. Across
        # nodes the counts of restarts can differ, and the launch scripts ask for a new store.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    return store, rank, size


def _address_towards(host: str) -> str | None:
    """This node's address on its route to `host`, or None if that is the loopback."""
    for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)  # for UDP this only looks up the route, and sends nothing
            address = probe.getsockname()[0]
            return None if ipaddress.ip_address(address).is_loopback else address
    return None


def _interface(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None


def _choose_interface(members: list[Member], rank: int) -> None:
    """Gloo would advertise the host name's address, which Debian and Ubuntu set to 127.0.1.1.

    On the master's own node its name may lead there too, so that node routes to another one.
    """
    other = next((member.address for member in members if member.address), None)
    address = members[rank].address or (other and _address_towards(other)) or LOOPBACK
    if name := _interface(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def device_problem(members: list[Member]) -> str | None:
    """Why these ranks cannot work together, if they cannot."""
    for rank, member in enumerate(members):
        if member.problem:
            return f"Rank {rank} on {member.host}: " * (len(members) > 1) + member.problem
    if len(has_gpu := {bool(member.gpu): rank for rank, member in enumerate(members)}) > 1:
        one, other = (f"{rank} on {members[rank].host}" for rank in (has_gpu[True], has_gpu[False]))
        return (
            f"Rank {one} has a GPU, and rank {other} has none.\n"
            "Give every rank a GPU, or hide them all with CUDA_VISIBLE_DEVICES=''."
        )
    users = Counter((member.host, member.gpu) for member in members if member.gpu)
    for (host, _), count in users.items():
        if count > 1:
            return (
                f"{count} ranks on {host} would share one GPU. Start a rank for each GPU: "
                "lower --nproc_per_node, or cluster.ranks_per_node."
            )
    return None


def meet(store: dist.Store, rank: int, size: int, local_rank: int) -> torch.device:
    """This rank's device, once all ranks have arrived and have been found fit."""
    problem = gpus.unusable()
    device = torch.device("cpu") if problem else hardware.default_device(local_rank)
    address = _address_towards(os.environ["MASTER_ADDR"]) if size > 1 else None
    store.set(f"member/{rank}", json.dumps([platform.node(), address, gpus.uuid(device), problem]))
    records = store.multi_get([f"member/{number}" for number in range(size)])
    members = [Member(*json.loads(record)) for record in records]
    if problem := device_problem(members):
        store.set(f"told/{rank}", "")
        if rank == 0:  # which may be serving the store
            store.wait([f"told/{number}" for number in range(size)])
        raise SharedError(problem)
    _choose_interface(members, rank)
    return device
