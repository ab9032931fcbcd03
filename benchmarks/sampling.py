"""Samples a second of each recipe through the Python API, beside diffusers with DPM-Solver.

Speed does not depend on the weights' values, so each of our models trains for one step.
"""

import numpy as np

import t2i_dist
from benchmarks.diffusers_model import Peer, Tuning
from benchmarks.timing import RUNS, command, prepared_mnist, rates
from t2i_dist.data.prepared import Prepared
from t2i_dist.runtime import hardware

ROOT = RUNS / "sampling"
RECIPES = {
    "diffusion": [],
    "dcgan": [],
    "autoencoder": [],
    "latent-diffusion": [f"teacher={ROOT / 'autoencoder'}"],
    "distill": [f"teacher={ROOT / 'diffusion'}"],
    "guide": [f"teacher={ROOT / 'diffusion'}", "model.pool=8"],
    "paper-diffusion": ["train.batch_size=8"],
}

if __name__ == "__main__":
    hardware.tune()
    peer = Peer(Prepared(prepared_mnist()), Tuning())
    rows = np.arange(peer.batch_size)
    rivals = {"diffusers": lambda: len(peer.sample(rows, 2).cpu())}
    for recipe, extra in RECIPES.items():
        settings = [f"run.dir={ROOT / recipe}", "train.steps=1", "log.samples_every=0"]
        command("train", "--config", recipe, *settings, *extra)
        if (pipeline := t2i_dist.load(ROOT / recipe)).method.generates:
            count = len(rows) if recipe == "paper-diffusion" else 2 * pipeline.batch_size
            rivals[recipe] = lambda p=pipeline, n=count: len(p.generate(["7"] * n))
    rates("Samples/s", rivals, 3, against_first=True)
