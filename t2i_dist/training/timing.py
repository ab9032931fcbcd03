"""How long a run will take, from timing a few steps that then leave no trace."""

import gc
import time
from contextlib import closing
from itertools import cycle, islice

from t2i_dist.config import Config
from t2i_dist.runtime.world import World
from t2i_dist.training import replay
from t2i_dist.training.inputs import Inputs
from t2i_dist.training.trainer import Trainer, build

WARM_UP_STEPS = 2
TIMED_SHARE, SHORTEST, LONGEST = 0.02, 1.0, 20.0  # of the run, within these seconds


def _seconds_a_step(trainer: Trainer, stage: range, seconds: float) -> float:
    """Of the slowest rank. The rounds double in length, so that waiting for the device is rare."""
    numbers = cycle(stage)

    def take(steps: int) -> float:
        began = time.perf_counter()
        for step in islice(numbers, steps):
            metrics = trainer.step(step, trainer.loader.feed(step, trainer.plan.rows), 0.01)
        float(metrics["learning_rate"])
        return max(trainer.world.gather(time.perf_counter() - began))

    take(steps := WARM_UP_STEPS)
    while (taken := take(steps)) < seconds / 2 and steps < len(stage):
        steps *= 2
    return taken / steps


def seconds_a_run(trainer: Trainer, seconds: float, first: int = 1) -> float:
    """Of its steps from the `first` on, by training for about these `seconds`."""
    stages = [range(max(first, s.start), s.stop) for s in trainer.stages() if first < s.stop]
    return sum(len(each) * _seconds_a_step(trainer, each, seconds / len(stages)) for each in stages)


def foresee(trainer: Trainer) -> float:
    """The seconds that all steps will take. A collective, and not for ZeRO stage 3."""
    start = replay.Snapshot(trainer.engines)
    seconds = seconds_a_run(trainer, SHORTEST)
    start.restore()
    return seconds


def spoken(seconds: float) -> str:
    for unit, length, most in [("seconds", 1, 90), ("minutes", 60, 120), ("hours", 3600, 48)]:
        if seconds < most * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds / 86400:,.0f} days"


def with_steps_of(config: Config, seconds: float) -> Config:
    """With as many steps of that length as train.minutes hold."""
    steps = min(10**9, max(1, int(60 * (config.train.minutes or 0) / seconds)))
    return config.model_copy(update={"train": config.train.model_copy(update={"steps": steps})})


def fit_to_minutes(config: Config, inputs: Inputs, world: World) -> Config:
    """A collective. Checkpoints store the steps, so a resumed run is never timed again."""
    budget = 60 * (config.train.minutes or 0)
    with closing(build(config, inputs, None, world)) as trainer:
        timed = min(LONGEST, max(SHORTEST, TIMED_SHARE * budget))
        each = seconds_a_run(trainer, timed) / config.train.steps
    del trainer
    gc.collect()  # before the real trainer needs its memory
    config = with_steps_of(config, each)
    steps = config.train.steps
    world.say(f"A step takes {1000 * each:.3g} ms, so train.minutes comes to {steps:,} steps.")
    return config
