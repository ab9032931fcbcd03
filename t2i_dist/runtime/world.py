"""The ranks of a job, and how they agree."""

import atexit
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from t2i_dist.errors import SharedError, Stopped, UserError, explain
from t2i_dist.runtime import hardware, rendezvous, watchdog

CONNECTING = timedelta(seconds=60)  # counted from when all ranks have arrived
# A rank may wait this long while another prepares data. A dead rank is noticed at once, and a
# stalled one by the watchdog.
PATIENCE = timedelta(hours=24)


def part(count: int, number: int, parts: int) -> range:
    """The `number`th of `parts` consecutive slices of `range(count)`, as equal as can be."""
    return range(count * number // parts, count * (number + 1) // parts)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    # Gloo on the hosts, so that agreeing on something never waits for a GPU.
    control: dist.ProcessGroup | None = None
    store: dist.Store | None = None
    background: dist.ProcessGroup | None = None  # as `control`, for one other thread

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        return part(count, self.rank, self.size)

    def say(self, message: str) -> None:
        if self.leads:
            print(message, flush=True)

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        watchdog.beat()
        return values

    def concatenate(self, rows: Tensor) -> Tensor:
        """Every rank's rows in order, on every rank's CPU."""
        return torch.cat(self.gather(rows.cpu())) if self.size > 1 else rows.cpu()

    def add(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place, on the device where it is."""
        if self.size > 1:
            dist.all_reduce(tensor, group=None if tensor.is_cuda else self.control)
        watchdog.beat()
        return tensor

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all. It may hold no other collective."""
        problem = None
        try:
            yield
        except Exception as error:
            if (problem := explain(error)) is None or self.size == 1:
                raise
        if problem := next(filter(None, self.gather(problem)), None):
            raise SharedError(problem)

    def first[T](self, work: Callable[[], T]) -> T:
        """Do the work on rank 0 alone. All ranks get its result, or its error."""
        with self.together():
            result = work() if self.leads else None
        return cast(T, self.gather(result)[0])


_joined: ContextVar[World | None] = ContextVar("joined", default=None)
_agreed = threading.Event()  # all ranks have left the last `visit` together


def joined() -> World | None:
    """The ranks, inside `join`."""
    return _joined.get()


def backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def mute_deepspeed_warnings() -> None:
    """torch warns of two of DeepSpeed's calls, which are harmless."""
    for pattern in (".*torch.distributed.* is deprecated", r"barrier\(\): using the device"):
        warnings.filterwarnings("ignore", pattern)


def _connect(kind: str, store: dist.Store, rank: int, size: int) -> list[Any]:
    """Start the default group, unless the caller has, and return two more for the hosts."""
    try:
        if not dist.is_initialized():
            dist.init_process_group(
                kind, store=store, rank=rank, world_size=size, timeout=CONNECTING
            )
        hosts: list[Any] = [dist.new_group(backend="gloo", timeout=CONNECTING) for _ in range(2)]
    except RuntimeError as error:
        interface = os.environ.get("GLOO_SOCKET_IFNAME")
        raise UserError(
            f"Rank {rank} cannot connect to the others through the interface {interface}: "
            f"{str(error).splitlines()[0]}\n"
            "Let the nodes reach each other on any port, or set GLOO_SOCKET_IFNAME."
        ) from None
    for group in (cast(dist.ProcessGroup, dist.group.WORLD), *hosts):
        group.set_timeout(PATIENCE)
    # DeepSpeed makes a group of its own, with these defaults. NCCL's 10 minutes would cut
    # engine.timeout short, and name no rank.
    vars(dist.distributed_c10d).update(
        default_pg_timeout=PATIENCE, default_pg_nccl_timeout=PATIENCE
    )
    return hosts


@cache
def _start() -> World:
    """Once in a process: DeepSpeed keeps the first group and the first kind of device it sees."""
    store, rank, size = rendezvous.open_store()
    local_rank = int(os.environ["LOCAL_RANK"])
    device = rendezvous.meet(store, rank, size, local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes it for the GPU's number
    elif size > 1:
        hardware.settle_rank(local_rank, int(os.getenv("LOCAL_WORLD_SIZE", 0)))
    atexit.register(_disconnect)
    if size == 1:
        dist.init_process_group(backend(device), store=store, rank=rank, world_size=size)
        return World(device)
    control, background = _connect(backend(device), store, rank, size)
    return World(device, rank, size, control, store, background)


def _disconnect() -> None:
    """Several ranks do so only if all have ended their work: NCCL would wait for the others."""
    if dist.is_initialized() and (dist.get_world_size() == 1 or _agreed.is_set()):
        dist.destroy_process_group()


def _agree(world: World) -> None:
    if world.size > 1:
        dist.barrier(world.control)  # leaving before the others can abort them
    _agreed.set()


@contextmanager
def visit() -> Iterator[World]:
    """The ranks that torchrun or Slurm started, which stay connected for the next visit."""
    world = _start()
    _agreed.clear()
    try:
        yield world
    except (SharedError, Stopped):
        _agree(world)
        raise
    _agree(world)


@contextmanager
def join() -> Iterator[World]:
    """For a command, which owns its process: tune that, and join the ranks or be the only one."""
    hardware.tune()
    mute_deepspeed_warnings()
    world = _start()
    token = _joined.set(world)
    try:
        with visit():
            yield world
    finally:
        _joined.reset(token)
        if world.size > 1:
            _disconnect()
