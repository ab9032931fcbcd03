"""What a checkpoint and its model file cost, as a share of the training between two of them."""

import time
from statistics import median

from benchmarks.trainers import fresh_trainer, take_step
from t2i_dist.runtime import world
from t2i_dist.training import saving

if __name__ == "__main__":
    with world.join() as ranks:
        for recipe in ("diffusion", "dcgan", "paper-diffusion"):
            steps, saves = [], []
            with fresh_trainer(recipe, ranks, "engine.compile=false") as trainer:
                saver = saving.Saver(trainer, None, 0)
                for step in range(1, 8):
                    began = time.perf_counter()
                    take_step(trainer, step)
                    steps.append(time.perf_counter() - began)
                    saver.save(step, 0, None)
                    saver.wait()  # which training does not
                    saves.append(time.perf_counter() - began - steps[-1])
            intervals = trainer.config.checkpoint
            between = min(intervals.every * median(steps), 60 * intervals.minutes)
            ranks.say(
                f"{recipe}: {median(saves) * 1000:.0f} ms every {between:.0f} s, "
                f"or {median(saves) / between:.2%}"
            )
