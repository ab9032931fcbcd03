"""The ranks of a job, and how they agree."""

import atexit
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from t2i_dist.errors import SharedError, explain
from t2i_dist.runtime import hardware

T = TypeVar("T")
PATIENCE = timedelta(hours=24)  # for one rank's download or preparing; a dead rank is seen at once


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

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        return part(count, self.rank, self.size)

    def say(self, message: str) -> None:
        if self.leads:
            print(message, flush=True)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def concatenate(self, rows: Tensor) -> Tensor:
        """Every rank's rows in order, on every rank's CPU."""
        return torch.cat(self.gather(rows.cpu())) if self.size > 1 else rows.cpu()

    def add(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place, on the device where it is."""
        if self.size > 1:
            dist.all_reduce(tensor, group=None if tensor.is_cuda else self.control)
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

    def first(self, work: Callable[[], T]) -> T:
        """Do the work on rank 0 alone. All ranks get its result, or its error."""
        with self.together():
            result = work() if self.leads else None
        return cast(T, self.gather(result)[0])


def _store() -> tuple[dist.Store, int, int]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        # DeepSpeed needs a group even when alone, and this one listens on no outside address.
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        if platform.system() == "Linux":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://"))
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        # torchrun keeps its store over a restart, with the dead ranks' addresses in it. Across
        # nodes the counts of restarts can differ, and the launch scripts ask for a new store.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    return store, rank, size


@cache
def _start() -> World:
    """Once in a process: DeepSpeed remembers the first group that it sees."""
    store, rank, size = _store()
    device = hardware.default_device(int(os.environ["LOCAL_RANK"]))
    if device.type == "cuda":
        # torchrun's ranks all see the same GPUs. Slurm may show each task only its own.
        local = int(os.environ["LOCAL_WORLD_SIZE"]) if dist.is_torchelastic_launched() else 1
        if local > torch.cuda.device_count():
            raise SharedError(
                f"This node has more ranks than its {torch.cuda.device_count()} GPUs. "
                "Lower --nproc_per_node."
            )
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes it for the GPU's number
    elif size > 1:
        hardware.settle_rank(int(os.environ["LOCAL_RANK"]), int(os.getenv("LOCAL_WORLD_SIZE", 0)))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    if size == 1:
        atexit.register(dist.destroy_process_group)
        return World(device)
    control: Any = dist.new_group(backend="gloo", timeout=PATIENCE)
    return World(device, rank, size, control)


def _leave(world: World) -> None:
    if world.size > 1:
        dist.barrier(world.control)  # leaving before the others can abort them
        dist.destroy_process_group()


@contextmanager
def join() -> Iterator[World]:
    """Join the ranks that torchrun or Slurm started, or be the only one."""
    hardware.tune()
    world = _start()
    try:
        yield world
    except SharedError:
        _leave(world)
        raise
    _leave(world)
