"""img2dataset's tars in place: loading beside WebDataset, and `prepare` on one rank and on two.

The JPEGs are made up, at img2dataset's 256 pixels and at 512, and are loaded at 256.
"""

import argparse
import io
import os
import shutil
import tarfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.timing import RUNS, command, rates, torchrun
from t2i_dist import config
from t2i_dist.data.batch import Batch
from t2i_dist.data.loader import Loader
from t2i_dist.data.prepared import Prepared
from t2i_dist.runtime import hardware

ROOT, SIZE, BATCH, BATCHES, TARS = RUNS / "tars", 256, 32, 20, 4


def write_tars(folder: Path, side: int, count: int) -> Path:
    """Smooth shapes with a little grain, which compress about as photographs do."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    words = [f"{a}{b}" for a in ("re", "un", "in", "pro") for b in ("d", "form", "side", "test")]
    grain = random.integers(0, 12, (side, side, 3), np.uint8)
    for shard in range(TARS):
        with tarfile.open(folder / f"{shard:05d}.tar", "w") as tar:
            for number in range(shard, count, TARS):
                coarse = Image.fromarray(random.integers(20, 220, (24, 24, 3), np.uint8))
                image = Image.fromarray(
                    np.asarray(coarse.resize((side, side)).point(lambda v: min(v, 240))) + grain
                )
                image.save(jpeg := io.BytesIO(), "JPEG", quality=95)
                text = " ".join(random.choice(words, 8)).encode()
                for suffix, content in [("jpg", jpeg.getvalue()), ("txt", text)]:
                    header = tarfile.TarInfo(f"{number:09d}.{suffix}")
                    header.size = len(content)
                    tar.addfile(header, io.BytesIO(content))
    return folder


def stock(source: Path, workers: int) -> Iterator[list]:
    fit = [transforms.Resize(SIZE), transforms.CenterCrop(SIZE), transforms.ToTensor()]
    shards = sorted(map(str, source.glob("*.tar")))
    pipeline = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(200)
    pipeline = pipeline.decode("pil").to_tuple("jpg", "txt").map_tuple(transforms.Compose(fit), str)
    return iter(DataLoader(pipeline.batched(BATCH), batch_size=None, num_workers=workers))


def ours(data: Path, workers: int) -> Iterator[Batch]:
    loader = Loader(
        Prepared(data).train, config.Data(workers=workers), 0, BATCH, torch.device("cpu")
    )
    return map(loader.assemble, loader.feeds(range(1, 10**9), range(BATCH)))


def loading() -> None:
    for side in (256, 512):
        source, data = write_tars(ROOT / f"source-{side}", side, 400), ROOT / f"set-{side}"
        command("prepare", source, "--out", data, "--size", SIZE, "--in-place", "--caption", "x")
        streams = {
            "t2i-dist": ours(data, hardware.cores()),
            "WebDataset": stock(source, hardware.cores()),
        }
        work = {n: lambda s=s: BATCH * len(list(islice(s, BATCHES))) for n, s in streams.items()}
        rates(f"JPEGs of {side} pixels, images/s", work, rounds=3)


def preparing(count: int) -> None:
    """With one core a rank, and the whole command timed."""
    source, cores = write_tars(ROOT / "source", SIZE, count), sorted(os.sched_getaffinity(0))
    os.environ["OMP_NUM_THREADS"], seconds = "1", []
    for ranks in (1, 2):
        os.sched_setaffinity(0, cores[:ranks])
        words = source, "--out", ROOT / f"ranks-{ranks}", "--size", SIZE, "--in-place"
        seconds.append(torchrun(ranks, "t2i_dist.prepare", *words).seconds)
    one, two = seconds
    print(f"prepare of {count:,}: {one:.1f} s on one rank, {two:.1f} s on two: {one / two:.2f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="images for `prepare`")
    count = parser.parse_args().count
    hardware.tune()
    shutil.rmtree(ROOT, ignore_errors=True)
    loading()
    preparing(count)
