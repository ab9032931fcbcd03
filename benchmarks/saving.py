"""What a checkpoint and its model file cost, as a share of the training between two of them."""

import tempfile
import time
from statistics import median

from benchmarks.timing import RUNS, prepared_mnist
from t2i_dist import recipes, world
from t2i_dist.training import loop
from t2i_dist.training.trainer import Trainer

if __name__ == "__main__":
    RUNS.mkdir(parents=True, exist_ok=True)
    with world.join() as ranks:
        for recipe in ("diffusion", "dcgan", "paper-diffusion"):
            with tempfile.TemporaryDirectory(dir=RUNS) as folder:
                settings = [
                    f"run.dir={folder}",
                    f"data.dir={prepared_mnist()}",
                    "engine.compile=false",
                ]
                config = recipes.resolve(recipe, settings)
                trainer = Trainer(config, loop.check(config, ranks.size), None, ranks)
                steps, saves, numbers = [], [], range(1, 8)
                for step, batches in zip(
                    numbers, trainer.loader.steps(numbers, trainer.plan.parts), strict=True
                ):
                    began = time.perf_counter()
                    float(sum(trainer.step(step, batches, 0.1).values()))
                    steps.append(time.perf_counter() - began)
                    trainer.save(step, 0)
                    saves.append(time.perf_counter() - began - steps[-1])
            between = min(config.checkpoint.every * median(steps), 60 * config.checkpoint.minutes)
            ranks.say(
                f"{recipe}: {median(saves) * 1000:.0f} ms every {between:.0f} s, "
                f"or {median(saves) / between:.2%}"
            )
