"""What a training step costs the host, on the null GPU: launches, syncs and time.

No kernel runs there, so the time is a floor on a real GPU's step, and says nothing else of one.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.timing import prepared_mnist
from t2i_dist.runs import recipes
from t2i_dist.runtime import world
from t2i_dist.training import job
from t2i_dist.training.trainer import Trainer

NULL_GPU = Path(__file__).parents[1] / "tests/nullgpu/run"
RECIPES = {
    1: ["diffusion", "dcgan", "paper-diffusion", "paper-dcgan"],
    2: ["diffusion-a100", "dcgan-a100"],
}
LOG_EVERY = 25


class Cost(NamedTuple):
    launches: float  # a step, logging included
    syncs: int  # the most in a step that does not log
    milliseconds: float  # a step, logging included


def measure(recipe: str, settings: Sequence[str], ranks: world.World, rounds: int = 8) -> Cost:
    """Of the real loop, from one step's start to the next's. Call it on the null GPU."""
    library, marks, step = ctypes.CDLL("libcuda.so.1"), [], Trainer.step
    counters = [ctypes.c_long.in_dll(library, name) for name in ("null_launches", "null_syncs")]

    def marked(*arguments: object) -> object:
        marks.append([*(counter.value for counter in counters), 1000 * time.perf_counter()])
        return step(*arguments)

    steps = (1 + rounds) * LOG_EVERY + 1
    quiet = ["log.samples_every=0", "log.held_out_every=1000000", f"log.every={LOG_EVERY}"]
    with mock.patch.object(Trainer, "step", marked):
        job.train(recipes.resolve(recipe, [*settings, *quiet, f"train.steps={steps}"]), ranks)
    costs = np.diff(marks, axis=0).reshape(-1, LOG_EVERY, 3)[1:]
    launches, _, milliseconds = np.median(costs.mean(1), 0)
    return Cost(launches, int(costs[:, :-1, 1].max()), milliseconds)


def show_rows(settings: Sequence[str]) -> None:
    with world.join() as ranks, tempfile.TemporaryDirectory() as own:
        root = ranks.gather(own)[0]
        for recipe in RECIPES[ranks.size]:
            cells = []
            for graph, rounds in [("false", 2), ("true", 20)]:
                changes = [f"run.dir={root}/{recipe}-{graph}", f"engine.graph={graph}"]
                changes += [f"data.dir={prepared_mnist()}", "engine.compile=false", *settings]
                cost = measure(recipe, changes, ranks, rounds)
                cells.append(f"{cost.launches:,.0f} | {cost.syncs} | {cost.milliseconds:.2f}")
            ranks.say(f"| `{recipe}` | {ranks.size} | {' | '.join(cells)} |")


def on_null_gpu(count: int, *arguments: str) -> None:
    """Run Python on that many, and print the rows of its table."""
    variables = {"NULLGPU_COUNT": str(count), "PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    line = [NULL_GPU, sys.executable, *arguments]
    done = subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    print(*(row for row in done.stdout.splitlines() if row[:1] == "|"), sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="such as engine.compile=true")
    settings = parser.parse_args().settings
    if "NULLGPU_COUNT" in os.environ:
        sys.exit(show_rows(settings))
    prepared_mnist()
    print("| Recipe | Ranks | Eager: launches | syncs | host ms | Graph: launches | syncs | ms |")
    print("|---" * 8 + "|")
    for count in RECIPES:
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={count}"]
        on_null_gpu(count, *torchrun, "-m", "benchmarks.launches", *settings)
