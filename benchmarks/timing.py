"""Timing rivals in turn, so that a noisy machine treats them alike, and running whole commands."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple

MNIST = Path("data/mnist")
RUNS = Path("runs/benchmarks")


def rates(
    title: str, rivals: Mapping[str, Callable[[], float]], rounds: int = 5
) -> dict[str, float]:
    """Each rival does some work and returns how much. One round warms up."""
    found: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + rounds):
        for name, work in rivals.items():
            time.sleep(0.3)  # the last rival's workers may still be fetching ahead
            began = time.perf_counter()
            found[name].append(work() / (time.perf_counter() - began))
    return show_rates(title, {name: values[1:] for name, values in found.items()})


def show_rates(title: str, found: Mapping[str, list[float]]) -> dict[str, float]:
    """The first is set against each of the others."""
    medians = {name: median(values) for name, values in found.items()}
    print(title)
    for place, (name, values) in enumerate(found.items()):
        lead = next(iter(medians.values())) / medians[name]
        ratio = f"  the first is {lead:.2f}×" * bool(place)
        spread = f"{min(values):,.1f} to {max(values):,.1f}"
        print(f"  {name:<44}{medians[name]:>12,.1f}  ({spread}){ratio}", flush=True)
    return medians


class Finished(NamedTuple):
    seconds: float
    gigabytes: float  # peak resident memory
    output: str

    @property
    def training_seconds(self) -> float:
        return float(re.findall(r"in ([\d.]+) s of training", self.output)[-1])


def python(*arguments: object) -> Finished:
    began = time.perf_counter()
    line = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output)
    return Finished(time.perf_counter() - began, usage.ru_maxrss / 1e6, output)


def command(*arguments: object) -> Finished:
    return python("-m", "t2i_dist", *arguments)


def torchrun(ranks: int, module: str, *arguments: object) -> Finished:
    options = ["--standalone", f"--nproc_per_node={ranks}"]
    return python("-m", "torch.distributed.run", *options, "-m", module, *arguments)


def prepared_mnist() -> Path:
    if not MNIST.exists():
        command("prepare", "mnist", "--out", MNIST)
    return MNIST
