"""From `train.minutes` to a number of steps, by timing a trainer that is then thrown away."""

import gc
import time
from contextlib import closing
from itertools import count

from t2i_dist.config import Config
from t2i_dist.runtime.world import World
from t2i_dist.training.inputs import Inputs
from t2i_dist.training.trainer import Trainer, build

WARM_UP_STEPS = 2
TIMED_SHARE, SHORTEST, LONGEST = 0.02, 1.0, 20.0  # of the run, within these seconds


def seconds_a_step(trainer: Trainer, seconds: float) -> float:
    """Of the slowest rank. The rounds double in length, so that waiting for the device is rare."""
    numbers = count(1)

    def take(steps: int) -> float:
        began = time.perf_counter()
        for _, step in zip(range(steps), numbers, strict=False):
            metrics = trainer.step(step, trainer.loader.feed(step, trainer.plan.rows), 0.01)
        float(metrics["learning_rate"])
        return max(trainer.world.gather(time.perf_counter() - began))

    take(steps := WARM_UP_STEPS)
    while (taken := take(steps)) < seconds / 2:
        steps *= 2
    return taken / steps


def fit_to_minutes(config: Config, inputs: Inputs, world: World) -> Config:
    """A collective. Checkpoints store the steps, so a resumed run is never timed again."""
    budget = 60 * (config.train.minutes or 0)
    with closing(build(config, inputs, None, world)) as trainer:
        each = seconds_a_step(trainer, min(LONGEST, max(SHORTEST, TIMED_SHARE * budget)))
    del trainer
    gc.collect()  # before the real trainer needs its memory
    steps = min(10**9, max(1, int(budget / each)))
    world.say(f"A step takes {1000 * each:.3g} ms, so train.minutes comes to {steps:,} steps.")
    return config.model_copy(update={"train": config.train.model_copy(update={"steps": steps})})
