"""Compiled steps beside eager ones: their rates, and the gaps that set the check's tolerances."""

import argparse
from itertools import count

from benchmarks.timing import rates
from benchmarks.trainers import fresh_trainer, take_step
from t2i_dist.runtime import world
from t2i_dist.training import replay
from t2i_dist.training.step import DirectStep
from t2i_dist.training.trainer import Trainer

STEPS_A_ROUND = {"diffusion": 40, "dcgan": 40, "paper-diffusion": 2, "paper-dcgan": 10}


def compare(trainer: Trainer, steps: int) -> None:
    fast, eager = trainer.run, DirectStep(trainer.loader, trainer.engines)
    numbers = count(1)

    def work(step):
        trainer.run = step
        for _ in range(steps):
            take_step(trainer, next(numbers))
        return steps * trainer.config.train.batch_size

    title = f"{trainer.config.recipe}, {trainer.plan.describe(trainer.world)}: images/s"
    rates(title, {"compiled": lambda: work(fast), "eager": lambda: work(eager)})
    later = replay.gaps(fast, eager, trainer.trials(), trainer.engines)
    for when, gaps in [("at the start", trainer.gaps), ("after those steps", later)]:
        print(f"  Gaps {when}:", ", ".join(f"{kind} {gap:.2g}" for kind, gap in gaps.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(STEPS_A_ROUND))
    parser.add_argument("--set", nargs="+", default=[], help="settings, such as start_from=RUN")
    options = parser.parse_args()
    replay.TOLERANCES.update(dict.fromkeys(replay.TOLERANCES, float("inf")))
    with world.join() as alone:
        for recipe in options.recipes:
            with fresh_trainer(recipe, alone, "engine.compile=true", *options.set) as built:
                compare(built, STEPS_A_ROUND.get(recipe, 10))
