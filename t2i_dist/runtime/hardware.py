"""The CPU and the GPU: which to use, at what precision, and their settings for speed."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from t2i_dist.errors import UserError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h
PIXELS_A_BATCH = {"cpu": 200_000, "cuda": 2_000_000}  # on a CPU, what stays in its caches


def cores() -> int:
    """How many this process may use, which under Slurm is fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count() or 1


def own_cores() -> int:
    """This rank's share, where the node's ranks may all use all of its cores."""
    return min(cores(), max(1, (os.cpu_count() or 1) // int(os.getenv("LOCAL_WORLD_SIZE", 1))))


def default_device(local_rank: int = 0) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # A launcher may show each task all of the node's GPUs, or only its own.
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def uses_bf16(precision: str, device: torch.device) -> bool:
    """`auto` means bf16 only where there are instructions for it: emulated, it is slower."""
    if precision not in ("auto", "bf16", "fp32"):
        raise UserError(f"The precision must be auto, bf16 or fp32, not {precision!r}.")
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu.get_capabilities().get("avx512_bf16", False)


def autocast(device: torch.device, bf16: bool) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16)


def inference_batch(device: torch.device, pixels: int) -> int:
    return max(1, PIXELS_A_BATCH[device.type] // pixels)


def memory_in_use(device: torch.device) -> int:
    """In bytes: the most that tensors have taken on a GPU, or else all that the process holds."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return psutil.Process().memory_info().rss


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for its queue, as a copy from unpinned memory would."""
    tensor = torch.as_tensor(array).contiguous()
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def expect_large_tensors() -> None:
    """Make malloc reuse large blocks, as `tune` does, but without changing a setting.

    glibc keeps freed blocks for reuse up to the size of the largest that it has seen, under 32 MB.
    """
    torch.empty(30 << 20, dtype=torch.uint8)


def settle_rank(local_rank: int, local_ranks: int) -> None:
    """Call before gloo starts its threads, which inherit both settings. Only Linux has them.

    A gloo thread that wakes up would pre-empt the one whose lock it needs, and then spin. Under
    SCHED_BATCH it waits instead. Ranks that fill the machine are also pinned to their own cores.
    """
    if platform.system() != "Linux":
        return
    allowed, threads = sorted(os.sched_getaffinity(0)), torch.get_num_threads()
    with suppress(OSError):  # some containers forbid it, which only costs time
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        if local_ranks * threads == len(allowed):
            os.sched_setaffinity(0, allowed[local_rank * threads :][:threads])


def _set_arithmetic(flush: bool = True, benchmark: bool = True, tf32: bool = False) -> None:
    torch.set_flush_denormal(flush)  # Adam's second moments decay into them, and they are slow
    torch.backends.cudnn.benchmark = benchmark
    torch.backends.cudnn.allow_tf32 = tf32  # fp32 means fp32; the fast choice is bf16


@contextmanager
def tuned() -> Iterator[None]:
    """As much of `tune` as can be undone."""
    flushes = sys.float_info.min / 2 == 0  # torch has no getter
    before = flushes, torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32
    _set_arithmetic()
    expect_large_tensors()
    try:
        yield
    finally:
        _set_arithmetic(*before)


def tune() -> None:
    """Process-wide settings for speed. Only commands call this: `t2i_dist.load` does not."""
    # By default glibc returns each freed activation to the kernel, and faults it in again.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
    _set_arithmetic()
