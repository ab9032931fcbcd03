"""Whole commands as a user waits for them, sampling through Python, and two ranks against one."""

import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import t2i_dist
from benchmarks.timing import RUNS, command, prepared_mnist, rates, torchrun

ROOT = RUNS / "commands"
STEPS = 150


def train(name: str, *settings: str) -> list[str]:
    shutil.rmtree(ROOT / name, ignore_errors=True)
    return [
        f"run.dir={ROOT / name}",
        f"data.dir={prepared_mnist()}",
        "log.samples_every=0",
        *settings,
    ]


def ranks_rate(ranks: int, name: str = "ranks") -> float:
    """Images/s with one thread and 96 images for each rank."""
    settings = train(name, f"train.steps={STEPS}", f"train.batch_size={96 * ranks}")
    return STEPS * 96 * ranks / torchrun(ranks, "t2i_dist.train", *settings).training_seconds


if __name__ == "__main__":
    sample = ["sample", ROOT / "run", "--count", 10, "--out", ROOT / "samples", "--prompt"]
    for title, arguments in {
        "--help": lambda: ["--help"],
        "train, for one step and its checkpoint": lambda: ["train", *train("run", "train.steps=1")],
        "sample, ten images of a cached prompt": lambda: [*sample, "7"],
        "sample, ten images of a new prompt": lambda: [*sample, f"a seven {uuid.uuid4().hex[:4]}"],
    }.items():
        seconds = [command(*arguments()).seconds for _ in range(3)]
        print(
            f"{title}: {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})",
            flush=True,
        )

    pipeline = t2i_dist.load(ROOT / "run")
    for count in (1, 1000):
        rates(
            f"generate, {count} at a time, images/s",
            {"diffusion": lambda n=count: len(pipeline.generate(["7"] * n))},
            3,
        )

    if pipeline.device.type == "cpu":
        os.environ["OMP_NUM_THREADS"] = "1"
        one, two = ranks_rate(1), ranks_rate(2)
        print(f"One rank {one:,.0f} images/s, two ranks {two:,.0f}: {two / one:.2f}×")
        with ThreadPoolExecutor() as pool:  # what the two cores give when nothing is exchanged
            apart = sum(pool.map(ranks_rate, (1, 1), "ab"))
        print(f"Two separate jobs at once {apart:,.0f}: {apart / one:.2f}×")
