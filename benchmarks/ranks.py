"""Two CPU ranks of one thread each against one, with a recipe's whole batch on every rank."""

import os
import shutil
from statistics import median

from benchmarks.timing import RUNS, prepared_mnist, torchrun
from t2i_dist import recipes

RUN = RUNS / "ranks"
STEPS = {"diffusion": 120, "paper-dcgan": 40, "paper-diffusion": 4}
ROUNDS = 3


def rate(recipe: str, ranks: int) -> float:
    """Images/s, by the command's own clock for training."""
    shutil.rmtree(RUN, ignore_errors=True)
    batch, steps = ranks * recipes.resolve(recipe).train.batch_size, STEPS[recipe]
    settings = [f"run.dir={RUN}", f"data.dir={prepared_mnist()}", "log.samples_every=0"]
    settings += [f"train.steps={steps}", f"train.batch_size={batch}"]
    done = torchrun(ranks, "t2i_dist.train", "--config", recipe, *settings)
    return steps * batch / done.training_seconds


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    for name in STEPS:
        one, two = zip(*((rate(name, 1), rate(name, 2)) for _ in range(ROUNDS)), strict=True)
        ratios = [b / a for a, b in zip(one, two, strict=True)]
        print(
            f"{name}: {median(one):,.0f} and {median(two):,.0f} images/s, "
            f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
