"""A command owns its process. The Python API borrows its caller's, and restores it."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from t2i_dist.errors import UserError
from t2i_dist.runtime import hardware, rendezvous, signals, world
from t2i_dist.runtime.world import World


@contextmanager
def _same_environment() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({k: v for k, v in before.items() if os.environ.get(k) != v})


@contextmanager
def _own_torch_state() -> Iterator[None]:
    """What a fresh process has. The caller may be under `no_grad`, or have another default type."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))  # pretrained networks draw from it
        stack.enter_context(hardware.tuned())
        yield


def _end_group() -> None:
    dist.destroy_process_group()
    if groups := sys.modules.get("deepspeed.utils.groups"):
        vars(groups)["_WORLD_GROUP"] = None  # its copy of the group, which it then makes anew


@contextmanager
def _alone() -> Iterator[World]:
    """DeepSpeed needs a process group even for one rank. Unless there is one, it is temporary."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        raise UserError(
            "This process is in a process group that no launcher describes. "
            "Start the script with torchrun, and leave init_process_group to t2i_dist."
        )
    with _same_environment(), ExitStack() as stack:
        store, rank, size = rendezvous.open_store()
        device = rendezvous.meet(store, rank, size, 0)
        if not dist.is_initialized():
            dist.init_process_group(world.backend(device), store=store, rank=rank, world_size=size)
            stack.callback(_end_group)
        yield World(device)


@contextmanager
def borrow_alone() -> Iterator[None]:
    """For one call that needs no other rank."""
    with warnings.catch_warnings(), _same_environment(), _own_torch_state():
        yield


@contextmanager
def borrow() -> Iterator[World]:
    """The ranks, for one call. Inside `world.join`, the process is ours and nothing is put back."""
    if joined := world.joined():
        yield joined
        return
    connect = world.visit if rendezvous.launched_ranks() > 1 else _alone
    with signals.restored(), connect() as ranks, borrow_alone(), ExitStack() as stack:
        if ranks.device.type == "cuda":  # a trainer changes the stream
            stack.enter_context(torch.cuda.device(ranks.device))
            stack.callback(torch.cuda.set_stream, torch.cuda.current_stream(ranks.device))
        world.mute_deepspeed_warnings()
        yield ranks
