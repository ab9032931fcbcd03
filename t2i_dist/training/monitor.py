"""The progress bar and TensorBoard. Metrics wait on the device, and are fetched in one go."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from t2i_dist.config import Config
from t2i_dist.evaluation import verdict
from t2i_dist.evaluation.evaluator import Score
from t2i_dist.runs import layout
from t2i_dist.runtime import files, hardware, pictures, progress
from t2i_dist.runtime.world import World
from t2i_dist.training import run_folder
from t2i_dist.training.events import Events

SECONDS = "time/training_seconds"


class Monitor:
    def __init__(
        self, config: Config, world: World, step: int, seconds: float, peak: float | None
    ) -> None:
        """`step` and `seconds` are what the run has behind it.

        `peak` is the images a second that the GPUs' peak FLOP/s would give, where that is known.
        """
        self.peak, self.waited = peak, 0.0
        self.config, self.world, self.folder = config, world, Path(config.run.dir)
        self.events = None
        if world.leads:
            self.events = Events(self.folder / layout.TENSORBOARD, step + 1)
            self.events.text(step + 1, "config", run_folder.to_yaml(config))
        self.bar = progress.bar(
            "Training", config.train.steps, "steps", initial=step, show=world.leads
        )
        self.held_out_losses: dict[int, float] = {}  # since this start, on rank 0
        self.waiting: list[tuple[int, str, Tensor]] = []
        self.step, self.seconds, self.clock = step, seconds, time.perf_counter()

    def record(self, step: int, metrics: Mapping[str, Tensor]) -> None:
        self.waiting += [(step, name, value) for name, value in metrics.items()]

    def timed[T](self, feeds: Iterable[T]) -> Iterator[T]:
        """The same, with the wait for each counted."""
        began = time.perf_counter()
        for feed in feeds:
            self.waited += time.perf_counter() - began
            yield feed
            began = time.perf_counter()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self.events:
            self.events.scalars(step, values)

    def tell(self, message: str) -> None:
        if self.world.leads:
            self.bar.write(message)
            sys.stdout.flush()  # a job's log is a file, and would get it only at the end

    def held_out(self, step: int, loss: float | None) -> None:
        if loss is not None:
            self.held_out_losses[step] = loss
            self.scalars(step, {"held_out/loss": loss})
            self.tell(f"Step {step:,}: held-out loss {loss:.4g}")

    def scores(self, step: int, scores: Mapping[str, Score]) -> None:
        self.scalars(step, {f"scores/{name}": score["mean"] for name, score in scores.items()})
        shown = (f"{name} {verdict.number(name, score['mean'])}" for name, score in scores.items())
        self.tell(f"Step {step:,}: {', '.join(shown)}")

    def flush(self, step: int) -> dict[int, dict[str, float]]:
        """Log the steps up to this one, and return their means over the ranks. A collective."""
        stacked = torch.stack([value for *_, value in self.waiting]).cpu()
        means = (self.world.add(stacked) / self.world.size).tolist()
        losses, by_step = {}, defaultdict[int, dict[str, float]](dict)
        for (when, name, _), value in zip(self.waiting, means, strict=True):
            by_step[when][name] = value
            if name.startswith("loss/"):
                losses[name.removeprefix("loss/")] = f"{value:.3g}"
        self.waiting.clear()
        for when, values in by_step.items():
            self.scalars(when, values)
        elapsed = time.perf_counter() - self.clock
        self.seconds += elapsed
        speed = (step - self.step) * self.config.train.batch_size / elapsed
        memory = hardware.memory_in_use(self.world.device)
        self.scalars(
            step,
            {"speed/images_per_second": speed, "memory/gib": memory / 2**30, SECONDS: self.seconds},
        )
        waited, self.waited = max(self.world.gather(self.waited)), 0.0
        self.scalars(step, {"time/share_waiting_for_data": waited / elapsed})
        if self.peak:
            self.scalars(step, {"speed/share_of_peak_flops": speed / self.peak})
        self.bar.set_postfix(losses, refresh=False)
        self.bar.update(step - self.step)
        self.step = step
        self.restart_clock()
        if self.events:
            self.events.file.flush()
        return by_step

    def restart_clock(self) -> None:
        """After saving, previews or scoring, which are not training time."""
        self.clock = time.perf_counter()

    def picture(self, step: int, grid: Image.Image) -> None:
        files.write(layout.preview(self.folder, step), pictures.png(grid))
        if self.events:
            self.events.image(step, "samples", grid)

    def close(self) -> None:
        self.bar.close()
        if self.events:
            self.events.file.close()
