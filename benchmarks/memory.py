"""A rank's memory at each ZeRO stage, for a model of 100 million weights. Linux only."""

import ctypes
import resource
import sys

import psutil
import torch

from benchmarks.timing import prepared_mnist, torchrun
from benchmarks.trainers import fresh_trainer, take_step
from t2i_dist.runtime import world

LARGE = ["model.core_width=4608", "model.core_blocks=2", "train.batch_size=32"]


def in_use(device: torch.device) -> tuple[float, float]:
    """Gigabytes now, and at the peak so far."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated() / 1e9, torch.cuda.max_memory_allocated() / 1e9
    ctypes.CDLL(None).malloc_trim(0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return psutil.Process().memory_info().rss / 1e9, peak / 1e9


def measure(stage: str) -> None:
    settings = ["engine.compile=false", f"engine.zero_stage={stage}", *LARGE]
    with world.join() as ranks, fresh_trainer("diffusion", ranks, *settings) as trainer:
        for step in (1, 2):
            take_step(trainer, step)
        held, peak = map(max, zip(*ranks.gather(in_use(ranks.device)), strict=True))
        weights = sum(shape.numel() for shape in trainer.engines[0].shapes.values())
        ranks.say(
            f"Stage {stage}, {ranks.size} ranks, {weights / 1e6:.0f}M weights: "
            f"{held:.2f} GB between steps, {peak:.2f} GB at the peak"
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        prepared_mnist()
        for number in range(4):
            done = torchrun(torch.cuda.device_count() or 4, "benchmarks.memory", number)
            print(*(line for line in done.output.splitlines() if "weights" in line), flush=True)
