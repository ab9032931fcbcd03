"""Time and peak memory of `prepare` and of streamed training, at 60,000 and 600,000 samples.

The sources are WebDataset tars of digits. A tenth of the samples have a caption of their own.
"""

import json
import shutil
import time
from itertools import cycle, islice
from pathlib import Path

import imagecodecs
import torch
import webdataset

from benchmarks.timing import RUNS, command
from t2i_dist import config
from t2i_dist.data.loader import Loader
from t2i_dist.data.prepare import MNIST
from t2i_dist.data.prepared import Prepared
from t2i_dist.data.readers import open_source

STEPS, BATCH = 200, 64


def write_source(folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    digits = list(islice(open_source(MNIST).records(), 10_000))
    with webdataset.ShardWriter(
        str(folder / "%04d.tar"), 10_000, verbose=0, encoder=False
    ) as writer:
        for number, digit in enumerate(islice(cycle(digits), count)):
            pixels, label = digit.image.copy(), digit.label
            pixels[0, 0] = number // len(digits)  # or `prepare` would merge the copies
            png = imagecodecs.png_encode(pixels)
            text = f"{label}" if number % 10 else f"{label} {number // 10:05d}"
            writer.write({"__key__": str(number), "png": png, "txt": text.encode()})


def first_batch_milliseconds(folder: Path, step: int) -> float:
    began = time.perf_counter()
    Loader(Prepared(folder).train, config.Data(), 0, BATCH, torch.device("cpu")).batch(
        step, range(BATCH)
    )
    return 1000 * (time.perf_counter() - began)


if __name__ == "__main__":
    for count in (60_000, 600_000):
        shutil.rmtree(root := RUNS / "growth", ignore_errors=True)
        write_source(root / "source", count)
        done = command("prepare", root / "source", "--out", root / "data")
        print(f"{count:,} samples\n  prepare: {done.seconds:.0f} s, {done.gigabytes:.2f} GB")
        settings = [f"data.dir={root / 'data'}", f"run.dir={root / 'run'}", "data.stream=true"]
        done = command("train", *settings, f"train.steps={STEPS}", f"train.batch_size={BATCH}")
        print(f"  {STEPS} streamed steps: {done.seconds:.1f} s in all, {done.gigabytes:.2f} GB")
        last = (
            json.loads((root / "data/manifest.json").read_text())["splits"]["train"]["count"]
            // BATCH
        )
        for step in (1, last - 1):
            best = min(first_batch_milliseconds(root / "data", step) for _ in range(5))
            print(
                f"  opening the set and reading step {step:,} of {last:,}: {best:.1f} ms",
                flush=True,
            )
    shutil.rmtree(root)
