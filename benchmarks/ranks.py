"""Two CPU ranks of one thread each against one, with a recipe's whole batch on every rank.

Two separate runs at once exchange nothing, so their sum is the most that the machine allows.
"""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.timing import RUNS, prepared_mnist, show_rates, torchrun
from t2i_dist.report.findings import read_curves
from t2i_dist.runs import recipes

STEPS_A_ROUND = {"diffusion": 60, "dcgan": 60, "paper-diffusion": 1, "paper-dcgan": 10}
ROUNDS, TURNS = 3, 3  # rounds in a command, and commands for each side


def logged_rates(recipe: str, ranks: int, extra: list[str]) -> list[float]:
    """The images/s that the command logs, after a round that warms up."""
    batch, steps = ranks * recipes.resolve(recipe).train.batch_size, STEPS_A_ROUND[recipe]
    settings = [f"data.dir={prepared_mnist()}", f"train.batch_size={batch}", *extra]
    settings += [f"train.steps={(1 + ROUNDS) * steps}", f"log.every={steps}", "log.samples_every=0"]
    with tempfile.TemporaryDirectory(dir=RUNS) as run:
        torchrun(ranks, "t2i_dist.train", "--config", recipe, f"run.dir={run}", *settings)
        return list(read_curves(Path(run))["speed/images_per_second"].values())[1:]


def separate_rates(recipe: str) -> list[float]:
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: logged_rates(recipe, 1, []), range(2))
    return [a + b for a, b in zip(first, second, strict=False)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["diffusion", "dcgan"])
    parser.add_argument("--settings", nargs="+", default=[], help="for the two ranks")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    RUNS.mkdir(parents=True, exist_ok=True)
    for name in options.recipes:
        found: dict[str, list[float]] = {"two ranks": [], "one rank": [], "two separate runs": []}
        for _ in range(TURNS):
            found["two ranks"] += logged_rates(name, 2, options.settings)
            found["one rank"] += logged_rates(name, 1, [])
            found["two separate runs"] += separate_rates(name)
        show_rates(f"{name}, training images/s", found)
