"""A recipe's trainer on its own, for the benchmarks that take its steps themselves."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager

from benchmarks.timing import RUNS, prepared_mnist
from t2i_dist.runs import recipes
from t2i_dist.runtime.world import World
from t2i_dist.training import preflight
from t2i_dist.training.trainer import Trainer, build


@contextmanager
def fresh_trainer(recipe: str, world: World, *settings: str) -> Iterator[Trainer]:
    """On MNIST unless the settings say otherwise, in a folder on the same disk as real runs."""
    RUNS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=RUNS) as folder:
        places = [f"run.dir={folder}", f"data.dir={prepared_mnist()}"]
        config = recipes.resolve(recipe, [*places, *settings])
        with closing(build(config, preflight.check(config, world.size), None, world)) as trainer:
            yield trainer


def take_step(trainer: Trainer, step: int) -> None:
    """From reading the batch until the device has finished."""
    feed = trainer.loader.feed(step, trainer.plan.rows)
    float(sum(trainer.step(step, feed, 0.1).values()))
