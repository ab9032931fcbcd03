"""Time and peak memory of a one-step `train`, on a made-up index of ten million rows.

The set is in place and in buckets, and each row has a caption entry of its own. All of them point
at the pictures and features of a small real set, which is timed too.
"""

import argparse
import shutil
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks.tars import write_tars
from benchmarks.timing import RUNS, command
from t2i_dist.data import prepared
from t2i_dist.data.prepared import Prepared
from t2i_dist.runtime import files

ROOT = RUNS / "index"


def _checksums(records: Sequence[bytes], count: int) -> np.ndarray:
    sums = map(prepared.checksum, cycle(records), range(count))
    return np.fromiter(sums, prepared.CHECKSUM, count)


def inflate(small: Prepared, out: Path, count: int) -> None:
    shutil.copytree(small.folder, out, symlinks=True)
    train, numbers = small.train, np.arange(len(small.captions))
    pictures = [
        prepared.read_spans(
            small.folder / train.shards[row["shard"][0]], row["offset"], row["length"]
        )[0]
        for row in train.samples[:, None]
    ]
    samples = np.resize(train.samples, count)
    samples["first"], samples["captions"] = len(small.lists) + np.arange(count), 1
    indexes = {
        prepared.index_name("train"): samples,
        prepared.buckets_name("train"): np.arange(count, dtype="u4").astype("u1")
        % len(small.buckets),
        prepared.checksums_name("train"): _checksums(list(map(prepared.token, pictures)), count),
        prepared.LISTS: np.concatenate([small.lists, np.arange(count)]),
        prepared.CAPTIONS: np.resize(small.captions, count),
        prepared.STRING_CHECKSUMS: _checksums([s.encode() for s in small.strings(numbers)], count),
        prepared.FEATURE_CHECKSUMS: _checksums(
            [f.tobytes() for f in small.features(numbers)], count
        ),
    }
    manifest, _ = prepared.read_manifest(out)
    manifest["splits"]["train"]["count"] = count
    for name, rows in indexes.items():
        rows.tofile(out / name)
        manifest["files"][name] = files.seal(out / name)
    prepared.write_manifest(out, manifest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000_000)
    count = parser.parse_args().count
    shutil.rmtree(ROOT, ignore_errors=True)
    source = write_tars(ROOT / "source", 64, 100)
    command("prepare", source, "--out", ROOT / "small", "--in-place", "--fit", "buckets")
    inflate(Prepared(ROOT / "small"), ROOT / "large", count)
    for name in ("small", "large"):
        settings = f"data.dir={ROOT / name}", f"run.dir={ROOT / 'runs' / name}", "train.steps=1"
        done = command("train", "--config", "transformer", *settings)
        rows = len(Prepared(ROOT / name).train)
        print(f"{rows:,} rows: {done.seconds:.1f} s, {done.gigabytes:.2f} GB", flush=True)
    shutil.rmtree(ROOT)
