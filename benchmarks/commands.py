"""Whole commands as a user waits for them, and sampling through Python."""

import shutil
import uuid
from statistics import median

import t2i_dist
from benchmarks.timing import RUNS, command, prepared_mnist, rates

ROOT = RUNS / "commands"


def first_step() -> list[str]:
    shutil.rmtree(ROOT / "run", ignore_errors=True)
    places = [f"run.dir={ROOT / 'run'}", f"data.dir={prepared_mnist()}"]
    return ["train", *places, "train.steps=1", "log.samples_every=0"]


if __name__ == "__main__":
    sample = ["sample", ROOT / "run", "--count", 10, "--out", ROOT / "samples", "--prompt"]
    for title, arguments in {
        "--help": lambda: ["--help"],
        "train, for one step and its checkpoint": first_step,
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
