"""A run's method with its first weights, and its loader."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from t2i_dist.config import Config, Data
from t2i_dist.data.batch import Batch
from t2i_dist.data.latents import Latents, StandIns
from t2i_dist.data.loader import Loader
from t2i_dist.data.prepared import Split
from t2i_dist.errors import UserError
from t2i_dist.methods.base import Method
from t2i_dist.models import perception
from t2i_dist.runs import autoencoders
from t2i_dist.runtime.world import World
from t2i_dist.training.inputs import Inputs
from t2i_dist.training.warm_start import WarmStart

CALIBRATION_PIXELS = 1024 * 32**2


def fixed_batches(
    split: Split, settings: Data, method: Method, size: int, count: int, device: torch.device
) -> Iterator[Batch]:
    """The same for every seed, with the run's mix of captions, and encoded if the method asks.

    No caption is dropped, and no image mirrored.
    """
    loader = Loader(split, Data(bare_labels=settings.bare_labels), 0, size, device)
    for step in range(1, count + 1):
        batch = loader.batch(step, range(size))
        yield replace(batch, images=method.encode(batch.images)) if method.encode else batch


def build_method(
    config: Config, inputs: Inputs, device: torch.device, fresh: bool = True
) -> Method:
    """Unless it is `fresh`, other weights are about to be loaded over it."""
    method = inputs.spec.build(config.run.seed).to(device)
    if method.uses_resnet(config.model):
        method.take_resnet(perception.load(device))
    if inputs.teacher:
        method.get_submodule("teacher").load_state_dict(inputs.teacher.weights, strict=False)
    if fresh and not inputs.rehearsal:
        size = min(1024, max(64, CALIBRATION_PIXELS // inputs.data.shape.pixels))
        with torch.no_grad():
            [batch] = fixed_batches(inputs.data.train, config.data, method, size, 1, device)
            method.calibrate(batch)
        if config.start_from:
            start = WarmStart(config.start_from, method, inputs.spec, inputs.teacher)
            method.load_state_dict(start.weights, strict=False)
    return method


def open_loader(config: Config, inputs: Inputs, method: Method, world: World) -> Loader:
    """One that streams."""
    data, settings, latents = inputs.data, config.data, None
    if method.encode:
        codec = inputs.teacher_hash or [config.method, config.model, config.run.seed]
        where = data, codec, settings.flip, Path(config.run.dir)
        path = world.first(lambda: autoencoders.latents_path(*where))
        kind = StandIns if inputs.rehearsal else Latents
        latents = kind(path, method.encode, data.train, settings.flip, world)
    loader = Loader(
        data.train, settings, config.run.seed, config.train.batch_size, world.device, latents
    )
    with world.together():
        if settings.stream is False and not loader.can_stay:
            raise UserError(
                f"{data.folder} has buckets or no stored text features, so it must stream. "
                "Leave data.stream=false out."
            )
    return loader


def build_loader(config: Config, inputs: Inputs, method: Method, world: World) -> Loader:
    loader, stream = open_loader(config, inputs, method, world), config.data.stream
    with world.together():
        if loader.fits if stream == "auto" else not stream:
            loader.keep_in_memory()
    return loader
