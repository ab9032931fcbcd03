"""The progress bar and TensorBoard. Figures wait on the device, and are fetched in one go."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import psutil
import torch
from PIL import Image
from torch import Tensor

from t2i_dist.config import Config
from t2i_dist.errors import SharedError
from t2i_dist.runtime import files, pictures, progress
from t2i_dist.runtime.world import World
from t2i_dist.training import run_folder
from t2i_dist.training.events import Events

GIVE_UP_AFTER = 10  # skipped steps in a row
LONGEST_SILENCE = 5.0  # seconds; slow steps are shown before `log.every` of them have passed
SECONDS = "time/training_seconds"


class Monitor:
    def __init__(self, config: Config, world: World, step: int, seconds: float) -> None:
        """`step` and `seconds` are what the run has behind it."""
        self.config, self.world, self.folder = config, world, Path(config.run.dir)
        self.events = None
        if world.leads:
            self.events = Events(self.folder / run_folder.TENSORBOARD, step + 1)
            self.events.text(step + 1, "config", run_folder.to_yaml(config))
        self.bar = progress.bar(
            "Training", config.train.steps, "steps", initial=step, show=world.leads
        )
        self.waiting: list[tuple[int, str, Tensor]] = []
        self.skipped_in_a_row: Counter[str] = Counter()
        self.step, self.seconds, self.clock = step, seconds, time.perf_counter()

    @property
    def overdue(self) -> bool:
        return time.perf_counter() - self.clock >= LONGEST_SILENCE

    def record(self, step: int, figures: Mapping[str, Tensor]) -> None:
        self.waiting += [(step, name, value) for name, value in figures.items()]

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self.events:
            self.events.scalars(step, values)

    def flush(self, step: int, give_up_after: int = GIVE_UP_AFTER) -> None:
        """Log all steps up to this one, and stop a run that cannot go on. A collective."""
        if self.waiting:
            self._fetch(step)
        if self.events:
            self.events.file.flush()
        if max(self.skipped_in_a_row.values(), default=0) >= give_up_after:
            raise SharedError(
                f"Stopped at step {step}: the loss or its gradient is no longer finite. "
                "No such step changed the weights or was saved.\n"
                "Start a new run with a lower optim.lr, or with engine.precision=fp32."
            )

    def _fetch(self, step: int) -> None:
        stacked = torch.stack([value.float() for *_, value in self.waiting]).cpu()
        means = (self.world.add(stacked) / self.world.size).tolist()
        losses, by_step = {}, defaultdict[int, dict[str, float]](dict)
        for (when, name, _), value in zip(self.waiting, means, strict=True):
            by_step[when][name] = value
            kind, _, subject = name.partition("/")
            if kind == "loss":
                losses[subject] = f"{value:.3g}"
            elif math.isfinite(value):
                self.skipped_in_a_row[subject] = 0
            else:
                self.skipped_in_a_row[subject] += 1
                if self.skipped_in_a_row[subject] == 1 and self.world.leads:
                    self.bar.write(f"Step {when} of the {subject} was not finite, and was skipped.")
        self.waiting.clear()
        for when, values in by_step.items():
            self.scalars(when, values)
        elapsed = time.perf_counter() - self.clock
        self.seconds += elapsed
        speed = (step - self.step) * self.config.train.batch_size / elapsed
        device = self.world.device
        memory = psutil.Process().memory_info().rss
        if device.type == "cuda":
            memory = torch.cuda.max_memory_allocated(device)
        self.scalars(
            step,
            {"speed/images_per_second": speed, "memory/gib": memory / 2**30, SECONDS: self.seconds},
        )
        self.bar.set_postfix(losses, refresh=False)
        self.bar.update(step - self.step)
        self.step = step
        self.restart_clock()

    def restart_clock(self) -> None:
        """After saving or scoring, which are not training time."""
        self.clock = time.perf_counter()

    def picture(self, step: int, grid: Image.Image) -> None:
        files.write(picture_path(self.folder, step), pictures.png(grid))
        if self.events:
            self.events.image(step, "samples", grid)

    def close(self) -> None:
        self.bar.close()
        if self.events:
            self.events.file.close()


def picture_path(folder: Path, step: int) -> Path:
    return folder / run_folder.SAMPLES / f"step-{step:08d}.png"
