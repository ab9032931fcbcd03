"""The device's side of a training step: assemble the batch, run each phase, update the EMA."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from t2i_dist.data.batch import Batch
from t2i_dist.data.loader import Feed, Loader
from t2i_dist.runtime import hardware
from t2i_dist.training.engine import Engine


class StepInput(NamedTuple):
    """All that differs from one step to the next, on the host."""

    due: tuple[bool, ...]  # for each phase, whether it runs
    rates: Tensor  # the share of the learning rates, and the EMA's weight
    feed: Feed

    @property
    def tensors(self) -> list[Tensor]:
        return [self.rates, *self.feed]

    @property
    def variant(self) -> tuple[object, ...]:
        """Steps of one variant run the same kernels on the same shapes."""
        return self.due, self.feed.images.shape, self.feed.text.shape


class StepOutput(NamedTuple):
    names: tuple[str, ...]
    metrics: Tensor  # one for each name
    batches: list[Batch]


type Step = Callable[[StepInput], StepOutput]


def _compile[F: Callable[..., Any]](function: F) -> F:
    """Shapes are fixed, so nothing compiles again in mid-run, where it would stall all ranks."""
    # None of these bears on us: text features are fp16 on purpose, and a CPU needs no CUDA.
    warnings.filterwarnings("ignore", "bf16 and fp16 are mixed")
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION is unset")
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")  # pure
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch")  # its own calls
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    torch._dynamo.config.recompile_limit = 64  # shapes, text lengths and sizes of micro-batch
    return torch.compile(function, dynamic=False)  # type: ignore[return-value]


class DirectStep:
    """Launches its kernels one by one."""

    def __init__(self, loader: Loader, engines: Sequence[Engine], compiled: bool = False) -> None:
        self.engines, self.device, parts = engines, loader.device, engines[0].plan.parts
        self.parts = [slice(p.start - parts[0].start, p.stop - parts[0].start) for p in parts]
        self.assemble = _compile(loader.assemble) if compiled else loader.assemble
        self.losses = [_compile(e.phase.loss) if compiled else e.phase.loss for e in engines]

    def __call__(self, given: StepInput) -> StepOutput:
        tensors = (hardware.upload(tensor, self.device) for tensor in given.tensors)
        return self.run(given.due, *tensors)

    def run(self, due: tuple[bool, ...], rates: Tensor, *feed: Tensor) -> StepOutput:
        """It reads nothing back from the device, and takes nothing else from the host."""
        rate, ema_weight = rates
        batches = [self.assemble(Feed(*feed).take(rows)) for rows in self.parts]
        resting = (e.phase.network for e, runs in zip(self.engines, due, strict=True) if not runs)
        if names := tuple(resting):
            batches = [replace(batch, resting=names) for batch in batches]
        metrics = {"learning_rate": rate * self.engines[0].optimizer.settings.lr}
        for engine, loss, runs in zip(self.engines, self.losses, due, strict=True):
            if runs:
                metrics |= engine.step(loss, batches, rate)
        for engine in self.engines:
            engine.ema.update(ema_weight)
        values = torch.stack([value.float() for value in metrics.values()])
        return StepOutput(tuple(metrics), values, batches)
