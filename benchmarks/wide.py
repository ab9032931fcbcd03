"""Every command and the Python API, small and large, on sets that no recipe was tuned on.

Fashion-MNIST is Debian's `dataset-fashion-mnist`, if that is installed, and the other sets are made
here. Speed does not depend on the weights' values, so runs are short.
"""

import json
import os
import random
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub.constants import HF_HOME
from PIL import Image

import t2i_dist
from benchmarks.timing import RUNS, command, python
from t2i_dist.data import phrasings
from t2i_dist.data.prepared import Prepared

ROOT = RUNS / "wide"
EXAMPLES = Path(__file__).parents[1] / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")
STEPS, MANY = 30, 10_000


def write_photos(folder: Path, count: int) -> list[object]:
    """JPEGs of 640×480 blotches, each with a caption of its own of 15 to 60 random words."""
    folder.mkdir(parents=True)
    words = sorted({*" ".join(phrasings.OPENINGS + phrasings.ENDINGS).split()})
    draw, colours = random.Random(0), np.random.default_rng(0)
    with (folder / "metadata.jsonl").open("w") as table:
        for number in range(count):
            blotches = Image.fromarray(colours.integers(0, 256, (24, 32, 3), np.uint8))
            blotches.resize((640, 480), Image.Resampling.BILINEAR).save(folder / f"{number}.jpg")
            text = " ".join(draw.choices(words, k=draw.randint(15, 60)))
            print(json.dumps({"file_name": f"{number}.jpg", "text": text}), file=table)
    return [folder]


def write_digits(folder: Path) -> list[object]:
    python(EXAMPLES / "coloured_digits.py", "make", folder, "--size", 64, "--count", MANY)
    return [folder]


def timed(title: str, *arguments: object) -> float:
    """Returns the seconds of training, if there was any."""
    done = command(*arguments)
    print(f"  {title:<44}{done.seconds:>7.1f} s{done.gigabytes:>7.2f} GB", flush=True)
    return done.training_seconds if arguments[0] == "train" else 0


def measure(folder: Path, source: list[object]) -> None:
    timed("prepare", "prepare", *source, "--out", folder / "data")
    for recipe in ("diffusion", "dcgan"):
        run = folder / recipe
        settings = [f"data.dir={folder / 'data'}", f"run.dir={run}", f"train.steps={STEPS}"]
        seconds = timed(f"train {recipe}, {STEPS} steps", "train", "--config", recipe, *settings)
        print(f"    {1000 * seconds / STEPS:.0f} ms a step")
        pipeline = t2i_dist.load(run)
        prompt = pipeline.metadata.prompts[-1]
        pipeline.generate(prompt)  # the first call pays for start-up
        for count in (1, 2 * pipeline.batch_size):
            began = time.perf_counter()
            pipeline.generate([prompt] * count)
            print(f"    generate {count}: {1000 * (time.perf_counter() - began):.1f} ms")
    sample = ["sample", run, "--prompt", prompt, "--out", folder / "samples", "--count"]
    for count in (1, MANY):
        timed(f"sample {count:,} from dcgan", *sample, count)
    data = Prepared(folder / "data")
    if data.classes:
        scoring = ["--data", data.folder, "--metrics", "accuracy,novelty"]
        timed("evaluate the run, and train the classifier", "evaluate", run, *scoring)
        timed(f"evaluate the folder of {MANY:,}", "evaluate", folder / "samples", *scoring)
        timed("report", "report", run, "--out", folder / "report.html")
    elif len(data.test):
        timed("evaluate the run's novelty", "evaluate", run, "--metrics", "novelty")


if __name__ == "__main__":
    shutil.rmtree(ROOT, ignore_errors=True)
    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=str(ROOT / "cache"))  # ours start empty
    sources = {
        "One photo": partial(write_photos, count=1),
        "2,000 photos with long captions": partial(write_photos, count=2000),
        "10,000 coloured digits of 64 pixels": write_digits,
    }
    if FASHION.is_dir():
        names = EXAMPLES / "fashion-classes.txt"
        sources["Fashion-MNIST"] = lambda _: [FASHION, "--classes", names]
    for number, (title, write) in enumerate(sources.items()):
        print(title, flush=True)
        measure(ROOT / str(number), write(ROOT / str(number) / "source"))
    shutil.rmtree(ROOT)
