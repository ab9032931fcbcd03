"""CUDA graphs: a function's kernels are recorded once, and then replayed by a single launch."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs cannot be captured on the default stream, so their work runs on this one."""
    return torch.cuda.Stream(device)


@contextmanager
def _uncollected() -> Iterator[None]:
    """Collecting an earlier trainer's or graph's remains makes CUDA calls that spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graph[T]:
    """`function`, for inputs of the examples' shapes. It must have run before on `stream`.

    Python's side of it is frozen: whatever varies between calls must be among the inputs.
    Graphs that never run at once may share a memory `pool`.
    """

    def __init__(
        self,
        function: Callable[..., T],
        examples: Sequence[Tensor],
        device: torch.device,
        pool: Any = None,
    ) -> None:
        self.inputs = [example.to(device, copy=True) for example in examples]
        self.graph = torch.cuda.CUDAGraph()
        # A failed capture does not put the stream back. NCCL's thread polls events meanwhile.
        with (
            _uncollected(),
            torch.cuda.stream(stream(device)),
            torch.cuda.graph(self.graph, pool, stream(device), "thread_local"),
        ):
            self.outputs = function(*self.inputs)

    def __call__(self, *inputs: Tensor) -> T:
        """Never waits for the device. The next call overwrites the result's tensors."""
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor.pin_memory() if tensor.is_cpu else tensor, non_blocking=True)
        self.graph.replay()
        return self.outputs


def relative_gap(found: Tensor, expected: Tensor) -> float:
    """Their distance, over the larger norm. Values that are not finite count as 0."""
    a, b = (x.detach().cpu().float().nan_to_num(0, 0, 0) for x in (found, expected))
    return float((a - b).norm() / max(float(a.norm()), float(b.norm()), 1e-30))


def first_line(error: BaseException) -> str:
    """Of what went wrong first: a failed capture also fails as it ends."""
    while error.__context__:
        error = error.__context__
    return f"{type(error).__name__}: {error}".splitlines()[0][:160]
