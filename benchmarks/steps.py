"""What one rank's step consists of: the figures from which scaling can be estimated.

The 64-pixel recipes are measured on a prepared set that is named as the argument.
"""

import sys
import time

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import prepared_mnist
from benchmarks.trainers import fresh_trainer, take_step
from t2i_dist.runs import recipes
from t2i_dist.runtime import world
from t2i_dist.training.trainer import Trainer


class Operations(TorchDispatchMode):
    """Counts those that do work, each of which would be at least one launch on a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def describe(trainer: Trainer) -> str:
    def step() -> float:
        began = time.perf_counter()
        take_step(trainer, 1)
        return time.perf_counter() - began

    seconds = min(step() for _ in range(4))
    with Operations() as operations:
        step()
    with FlopCounterMode(display=False) as flops:
        step()
    weights = sum(shape.numel() for engine in trainer.engines for shape in engine.shapes.values())
    return (
        f"{seconds * 1000:.1f} ms, {operations.count} operations, "
        f"{flops.get_total_flops() / 1e9:.1f} GFLOP, {4 * weights / 1e6:.1f} MB of gradients"
    )


if __name__ == "__main__":
    sets = {
        recipe: prepared_mnist()
        for recipe in ("diffusion", "dcgan", "diffusion-a100", "dcgan-a100")
    }
    sets |= {recipe: data for data in sys.argv[1:2] for recipe in ("diffusion-64", "dcgan-64")}
    with world.join() as alone:
        for recipe, data in sets.items():
            batch = recipes.resolve(recipe).train.batch_size // (8 if "-" in recipe else 1)
            sizes = [f"train.batch_size={batch}", f"train.micro_batch={batch}"]
            settings = [f"data.dir={data}", "engine.compile=false", *sizes]
            with fresh_trainer(recipe, alone, *settings) as built:
                alone.say(f"{recipe}, {batch} images: {describe(built)}")
