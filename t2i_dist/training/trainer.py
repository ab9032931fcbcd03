"""A run's method, batches and engines, put together from the start or from a checkpoint."""

from pathlib import Path

import torch
from torch import Tensor

from t2i_dist.config import Config
from t2i_dist.data import prepared
from t2i_dist.data.loader import Batch, Loader
from t2i_dist.errors import UserError
from t2i_dist.methods.base import Method
from t2i_dist.runs import model_file
from t2i_dist.runtime import files
from t2i_dist.runtime.world import World
from t2i_dist.training import checkpoints, plan, run_folder
from t2i_dist.training.checkpoints import Checkpoint, Progress
from t2i_dist.training.engine import Engine
from t2i_dist.training.inputs import Inputs
from t2i_dist.training.latents import Latents
from t2i_dist.training.review import Review, fixed_batches

CALIBRATION_PIXELS = 1024 * 32**2
PROBE_SAMPLES = 4


def _start_from(run: str, method: Method) -> None:
    """Take over another model's networks, where this method trains one of the same name."""
    trained = tuple(f"{phase.network}." for phase in method.phases)
    own = method.state_dict()
    taken = {k: v for k, v in model_file.read(Path(run)).weights.items() if k.startswith(trained)}
    if not taken:
        raise UserError(f"start_from={run} has none of the networks that this recipe trains.")
    for name, tensor in taken.items():
        if name not in own or own[name].shape != tensor.shape:
            raise UserError(
                f"start_from={run} does not fit this model, at {name}. "
                "The two need the same model settings, image size and classes."
            )
    method.load_state_dict(taken, strict=False)


def build_method(
    config: Config, inputs: Inputs, device: torch.device, fresh: bool = True
) -> Method:
    """Unless it is `fresh`, the engines are about to load a checkpoint over it."""
    method = inputs.blueprint.build(config.run.seed).to(device)
    if inputs.teacher:
        method.get_submodule("teacher").load_state_dict(inputs.teacher.weights, strict=False)
    if fresh:
        size = min(1024, max(64, CALIBRATION_PIXELS // inputs.data.size**2))
        with torch.no_grad():
            [batch] = fixed_batches(inputs.data.train, config.data, method, size, 1, device)
            method.calibrate(batch)
        if config.start_from:
            _start_from(config.start_from, method)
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
            self.method = build_method(config, inputs, world.device, fresh=not saved)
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

    def step(self, step: int, batches: list[Batch], rate: float) -> dict[str, Tensor]:
        """Each phase that is due, in order. The figures stay on the device."""
        figures: dict[str, Tensor] = {}
        for engine in self.engines:
            if step % engine.phase.every == 0:
                figures |= engine.step(batches, rate)
        for engine in self.engines:
            engine.update_average(step)
        return figures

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
