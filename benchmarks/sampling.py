"""Samples a second of each recipe through the Python API.

Speed does not depend on the weights' values, so each of our models trains for one step.
"""

import t2i_dist
from benchmarks.timing import RUNS, command, rates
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
    for recipe, extra in RECIPES.items():
        settings = [f"run.dir={ROOT / recipe}", "train.steps=1", "log.samples_every=0"]
        command("train", "--config", recipe, *settings, *extra)
        if (pipeline := t2i_dist.load(ROOT / recipe)).method.generates:
            count = 32 if recipe == "paper-diffusion" else 2 * pipeline.batch_size
            draw = {recipe: lambda p=pipeline, n=count: len(p.generate(["7"] * n))}
            rates("Samples/s", draw, 3)
