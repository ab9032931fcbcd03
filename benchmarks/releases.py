"""Whole commands, beside those of the first release, which is taken from this clone's history."""

import argparse
import json
import os
import random
import shutil
import struct
import subprocess
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
from huggingface_hub.constants import HF_HOME
from PIL import Image

from benchmarks.timing import RUNS, Finished, python
from t2i_dist.data.prepare import MNIST
from t2i_dist.data.readers import open_source

FIRST_RELEASE = "89b17c8"
ROOT, CHECKOUT = (RUNS / "releases").resolve(), Path(__file__).resolve().parents[1]
type Run = Callable[..., Finished]


def random_captions(count: int, fewest: int, most: int) -> list[str]:
    """Of random words, so that few begin alike."""
    text = Path(__file__).with_name("unseen_phrasings.txt").read_text()
    words, draw = sorted(set(filter(str.isalpha, text.split()))), random.Random(0)
    return [" ".join(draw.choices(words, k=draw.randint(fewest, most))) for _ in range(count)]


def short_captions(folder: Path) -> None:
    pixels = random.Random(0).randbytes
    with (folder / "metadata.jsonl").open("w") as table:
        for number, caption in enumerate(random_captions(11_000, 3, 8)):
            Image.frombytes("RGB", (16, 16), pixels(768)).save(folder / f"{number}.png")
            print(json.dumps({"file_name": f"{number}.png", "text": caption}), file=table)


def tiny_images(folder: Path, copies: int = 30) -> None:
    """300,000 digits in IDX files, with one label for all, so that CLIP has little to do."""
    digits = np.stack([record.image for record in islice(open_source(MNIST).records(), 10_000)])
    images = np.tile(digits, (copies, 1, 1))
    images[:, 0, 0] = np.arange(copies).repeat(len(digits))  # or `prepare` would merge the copies
    for name, values in [("images-idx3", images), ("labels-idx1", images[:, 0, 1])]:
        header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
        (folder / f"train-{name}-ubyte").write_bytes(header + values.tobytes())


def prepare(write: Callable[[Path], None], run: Run, folder: Path) -> float:
    if not (source := ROOT / write.__name__).exists():
        source.mkdir()
        write(source)
    return run("prepare", source, "--out", folder / write.__name__).seconds


def train(run: Run, folder: Path) -> float:
    """The default on MNIST. Today's classifier judges both releases' models."""
    run("prepare", "mnist", "--out", folder / "mnist")
    done = run("train", f"data.dir={folder / 'mnist'}", f"run.dir={folder / 'run'}", "run.seed=4")
    print(in_tree(CHECKOUT, "evaluate", folder / "run", "--metrics", "accuracy,novelty").output)
    return done.seconds


def evaluate(run: Run, folder: Path) -> float:
    """A labelled set's first, which trains its classifier."""
    run("prepare", "mnist", "--out", folder / "mnist")
    run("train", f"data.dir={folder / 'mnist'}", f"run.dir={folder / 'step'}", "train.steps=1")
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache"), HF_HOME=HF_HOME):
        done = run("evaluate", folder / "step", "--metrics", "accuracy", "--count", 200)
    return done.seconds


CASES: dict[str, Callable[[Run, Path], float]] = {
    "captions": partial(prepare, short_captions),
    "images": partial(prepare, tiny_images),
    "evaluate": evaluate,
    "train": train,
}


def in_tree(tree: Path, *arguments: object) -> Finished:
    with mock.patch.dict(os.environ, PYTHONPATH=str(tree)):
        return python("-P", "-m", "t2i_dist", *arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default, all")
    names = parser.parse_args().cases or CASES
    shutil.rmtree(ROOT, ignore_errors=True)
    ROOT.mkdir(parents=True)
    archive, first = ROOT / "first.tar", ROOT / "first"
    subprocess.run(["git", "-C", CHECKOUT, "archive", "-o", archive, FIRST_RELEASE], check=True)
    shutil.unpack_archive(archive, first, filter="data")
    for name in names:
        ours, theirs = (
            CASES[name](partial(in_tree, tree), ROOT / side)
            for side, tree in [("now", CHECKOUT), ("then", first)]
        )
        print(f"{name}: {ours:.1f} s against {theirs:.1f} s, {theirs / ours:.2f}×", flush=True)
    shutil.rmtree(ROOT)
