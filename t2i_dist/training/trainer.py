"""A run's method, batches and engines, put together from the start or from a checkpoint."""

from pathlib import Path

import torch

from t2i_dist import files, model_file
from t2i_dist.config import Config
from t2i_dist.data import prepared
from t2i_dist.data.loader import Batch, Loader
from t2i_dist.methods.base import Method
from t2i_dist.training import checkpoints, plan, run_folder
from t2i_dist.training.checkpoints import Checkpoint, Progress
from t2i_dist.training.engine import Engine
from t2i_dist.training.inputs import Inputs
from t2i_dist.training.latents import Latents
from t2i_dist.training.review import Review
from t2i_dist.world import World

CALIBRATION_PIXELS = 1024 * 32**2
PROBE_SAMPLES = 4


def _calibration_batch(config: Config, inputs: Inputs, device: torch.device) -> Batch:
    size = min(1024, max(64, CALIBRATION_PIXELS // inputs.data.size**2))
    settings = config.data.model_copy(update={"caption_dropout": 0})
    return Loader(inputs.data.train, settings, 0, size, device).batch(1, range(size))


def build_method(config: Config, inputs: Inputs, device: torch.device) -> Method:
    method = inputs.blueprint.build(config.run.seed)
    if inputs.teacher:
        method.get_submodule("teacher").load_state_dict(inputs.teacher.weights, strict=False)
    with torch.no_grad():
        method.to(device).calibrate(_calibration_batch(config, inputs, device))
    return method


def build_loader(config: Config, inputs: Inputs, method: Method, world: World) -> Loader:
    data, settings, latents = inputs.data, config.data, None
    if method.encode:
        key = files.fingerprint([data.fingerprint, inputs.teacher_hash, settings.flip])[:12]
        path = Path(config.run.dir) / f"latents-{key}.bin"
        latents = Latents(path, method.encode, data.train, settings.flip, world)
    loader = Loader(
        data.train, settings, config.run.seed, config.train.batch_size, world.device, latents
    )
    resident = loader.fits if settings.stream == "auto" else not settings.stream
    # A streamed set is too large to hash at each start; its images carry their own checksums.
    unread = () if resident else (".tar", prepared.FEATURES)
    with world.together():
        names = [name for name in data.manifest["files"] if not name.endswith(unread)]
        data.check(names[world.rank :: world.size])
        if resident:
            loader.keep_in_memory()
    return loader


class Trainer:
    def __init__(
        self, config: Config, inputs: Inputs, saved: Checkpoint | None, world: World
    ) -> None:
        self.config, self.inputs, self.world = config, inputs, world
        self.folder = Path(config.run.dir)
        with world.together():
            self.method = build_method(config, inputs, world.device)
        self.loader = build_loader(config, inputs, self.method, world)
        probe = self.loader.batch(1, range(PROBE_SAMPLES))
        self.plan = plan.make(config, world, plan.activation_bytes(self.method, probe))
        self.engines = [
            Engine(
                self.method.get_submodule(phase.network),
                phase,
                config.optim,
                self.plan,
                world,
                saved,
            )
            for phase in self.method.phases
        ]
        self.review = Review(config, inputs, self.method, self.engines, world)

    def save(self, step: int, seconds: float) -> None:
        fragments = {k: v for engine in self.engines for k, v in engine.fragments().items()}
        progress = Progress(
            step=step,
            seconds=seconds,
            config=self.config.model_dump(mode="json"),
            data=self.inputs.data.fingerprint,
            teacher=self.inputs.teacher_hash,
        )
        root = self.folder / run_folder.CHECKPOINTS
        checkpoints.save(root, fragments, progress, self.config.checkpoint.keep, self.world)
        self.export(step)

    def export(self, step: int) -> None:
        model = self.review.model(step)
        self.world.first(lambda: model.save(self.folder / model_file.NAME))
