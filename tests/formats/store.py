"""Write the example of a new format version: `PYTHONPATH=tests python tests/formats/store.py N`.

Run it once, when the version is made. An example that has been released is never written again.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import jobs
import t2i_dist
from conftest import read_mnist, write_idx
from t2i_dist.data import phrasings


def write_set():
    images, labels = read_mnist("t10k")
    images, labels = images[labels < 3, 5:-6, 5:-6], labels[labels < 3]
    write_idx(Path("source"), images, labels, t10k=slice(6), train=slice(6, 30))
    phrasings.TOTAL = 0  # bare labels only, which keeps the file small
    assert jobs.command("prepare", "source", "--out", "data") == 0


def write_run(recipe):
    """Returns the image that the run makes."""
    extra = [f"teacher={jobs.TEACHERS[recipe]}"] if recipe in jobs.TEACHERS else []
    extra += ["engine.zero_stage=3", "log.samples_every=0"]
    arguments = jobs.train_arguments(recipe, "data", recipe, *extra, steps=2)
    jobs.finish(jobs.start([*jobs.launcher("t2i_dist.train", 2), *arguments]))
    expected = {}
    if recipe != "autoencoder":
        [image] = t2i_dist.load(recipe, precision="fp32").generate("2")
        expected["image"] = np.array(image).tolist()
    return expected


def stored(entry):
    if not entry.name.endswith((".lock", "tensorboard")):
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    out = Path(__file__).resolve().with_name(f"{int(sys.argv[1])}.tar.xz")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(out, "x:xz") as archive:
        os.chdir(folder)
        write_set()
        Path("expected.json").write_text(
            json.dumps({name: write_run(name) for name in jobs.METHODS})
        )
        for name in ("data", "expected.json", *jobs.METHODS):
            archive.add(name, filter=stored)
