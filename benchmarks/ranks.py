"""Two CPU ranks of one thread each against one, with a recipe's whole batch on every rank."""

import argparse
import os
import shutil

from benchmarks.timing import RUNS, prepared_mnist, show_rates, torchrun
from t2i_dist.report.findings import read_curves
from t2i_dist.runs import recipes

RUN = RUNS / "ranks"
STEPS_A_ROUND = {"diffusion": 25, "dcgan": 40, "paper-diffusion": 1, "paper-dcgan": 10}
ROUNDS, TURNS = 3, 3  # rounds in a command, and commands for each side


def logged_rates(recipe: str, ranks: int) -> list[float]:
    """The images/s that the command logs, after a round that warms up."""
    shutil.rmtree(RUN, ignore_errors=True)
    batch, steps = ranks * recipes.resolve(recipe).train.batch_size, STEPS_A_ROUND[recipe]
    settings = [f"run.dir={RUN}", f"data.dir={prepared_mnist()}", f"train.batch_size={batch}"]
    settings += [f"train.steps={(1 + ROUNDS) * steps}", f"log.every={steps}", "log.samples_every=0"]
    torchrun(ranks, "t2i_dist.train", "--config", recipe, *settings)
    return list(read_curves(RUN)["speed/images_per_second"].values())[1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["diffusion", "dcgan"])
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    for name in parser.parse_args().recipes:
        found: dict[str, list[float]] = {"two ranks": [], "one rank": []}
        for _ in range(TURNS):
            found["two ranks"] += logged_rates(name, 2)
            found["one rank"] += logged_rates(name, 1)
        show_rates(f"{name}, training images/s", found)
