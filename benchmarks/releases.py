"""Whole commands, beside those of the first release, which is taken from this clone's history."""

import argparse
import json
import os
import random
import shutil
import struct
import subprocess
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import RUNS, python
from t2i_dist.data.prepare import MNIST
from t2i_dist.data.readers import open_source

FIRST_RELEASE = "89b17c8"
ROOT, CHECKOUT = (RUNS / "releases").resolve(), Path(__file__).resolve().parents[1]


def random_captions(count: int, fewest: int, most: int) -> list[str]:
    """Of random words, so that few begin alike."""
    text = Path(__file__).with_name("unseen_phrasings.txt").read_text()
    words, draw = sorted(set(filter(str.isalpha, text.split()))), random.Random(0)
    return [" ".join(draw.choices(words, k=draw.randint(fewest, most))) for _ in range(count)]


def short_captions(folder: Path) -> list[object]:
    pixels = random.Random(0).randbytes
    with (folder / "metadata.jsonl").open("w") as table:
        for number, caption in enumerate(random_captions(11_000, 3, 8)):
            Image.frombytes("RGB", (16, 16), pixels(768)).save(folder / f"{number}.png")
            print(json.dumps({"file_name": f"{number}.png", "text": caption}), file=table)
    return [folder]


def tiny_images(folder: Path, copies: int = 30) -> list[object]:
    """300,000 digits in IDX files, with one label for all, so that CLIP has little to do."""
    digits = np.stack([record.image for record in islice(open_source(MNIST).records(), 10_000)])
    images = np.tile(digits, (copies, 1, 1))
    images[:, 0, 0] = np.arange(copies).repeat(len(digits))  # or `prepare` would merge the copies
    for name, values in [("images-idx3", images), ("labels-idx1", images[:, 0, 1])]:
        header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
        (folder / f"train-{name}-ubyte").write_bytes(header + values.tobytes())
    return [folder]


SOURCES = {"captions": short_captions, "images": tiny_images}


def seconds(tree: Path, *arguments: object) -> float:
    os.environ["PYTHONPATH"] = str(tree)
    return python("-P", "-m", "t2i_dist", *arguments).seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", help=f"of {', '.join(SOURCES)}; by default, all")
    names = parser.parse_args().sources or SOURCES
    shutil.rmtree(ROOT, ignore_errors=True)
    ROOT.mkdir(parents=True)
    archive, first = ROOT / "first.tar", ROOT / "first"
    subprocess.run(["git", "-C", CHECKOUT, "archive", "-o", archive, FIRST_RELEASE], check=True)
    shutil.unpack_archive(archive, first, filter="data")
    for name in names:
        (ROOT / name).mkdir()
        source = SOURCES[name](ROOT / name)
        ours, theirs = (
            seconds(tree, "prepare", *source, "--out", ROOT / f"{name}-{tree.name}")
            for tree in (CHECKOUT, first)
        )
        print(f"prepare, {name}: {ours:.1f} s against {theirs:.1f} s, {theirs / ours:.2f}×")
    shutil.rmtree(ROOT)
