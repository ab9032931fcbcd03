"""The moving average as a model file, and looks at how good it is."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from t2i_dist import seeds
from t2i_dist.config import Config, Data
from t2i_dist.data.loader import Batch, Loader, to_pixels, to_signed
from t2i_dist.data.prepared import EMPTY_CAPTION, NO_LABEL, Split
from t2i_dist.data.showcase import showcase
from t2i_dist.evaluation import evaluator
from t2i_dist.evaluation.subjects import Generated
from t2i_dist.inference.pipeline import Pipeline, image_seeds
from t2i_dist.methods.base import Method
from t2i_dist.runs import model_file
from t2i_dist.runs.model_file import Card, ModelFile
from t2i_dist.runtime import hardware, pictures
from t2i_dist.runtime.world import World
from t2i_dist.text.features import Text
from t2i_dist.training.engine import Engine
from t2i_dist.training.inputs import Inputs
from t2i_dist.training.monitor import Monitor

HELD_OUT_BATCH, HELD_OUT_BATCHES = 64, 4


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


class Review:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        method: Method,
        engines: Sequence[Engine],
        world: World,
    ) -> None:
        self.config, self.inputs, self.data = config, inputs, inputs.data
        self.method, self.engines, self.world = method, engines, world
        self.shown, self.shown_samples = showcase(self.data)

    def _state(self) -> dict[str, torch.Tensor]:
        taught = self.inputs.teacher.weights if self.inputs.teacher else {}
        state = {f"teacher.{name}": tensor for name, tensor in taught.items()}
        for engine in self.engines:
            state |= engine.averaged()
        return model_file.exported(self.method, state)

    def model(self, step: int) -> ModelFile:
        """A collective."""
        numbers = np.array([EMPTY_CAPTION, *self.shown])
        prompts = dict(zip(self.data.strings(numbers), self.data.features(numbers), strict=True))
        card = Card(
            recipe=self.config.recipe,
            blueprint=self.inputs.blueprint,
            text_encoder=self.data.manifest["text_encoder"],
            step=step,
            data_dir=os.path.relpath(
                self.data.folder.resolve(), Path(self.config.run.dir).resolve()
            ),
            data=self.data.fingerprint,
            prompts=tuple(prompts),
        )
        return ModelFile(card, self._state(), prompts)

    def due(self, step: int) -> list[str]:
        intervals = {
            "held_out": self.config.log.held_out_every,
            "samples": self.config.log.samples_every,
            "scores": self.config.evaluate.every,
        }
        last = step == self.config.train.steps
        return [name for name, every in intervals.items() if every and (last or step % every == 0)]

    def look(self, step: int, monitor: Monitor) -> None:
        """Log whatever is due at this step. A collective."""
        due = self.due(step)
        pipeline = Pipeline(self.model(step), self.world.device, self.config.engine.precision)
        with (
            self.world.together(),
            torch.no_grad(),
            hardware.autocast(self.world.device, pipeline.bf16),
        ):
            if self.world.leads and "held_out" in due:
                monitor.scalars(step, self._held_out(pipeline.method))
            if self.world.leads and "samples" in due:
                monitor.picture(step, pictures.grid(self._illustrate(pipeline.method)))
        if "scores" in due:
            settings = self.config.evaluate
            subject = Generated(pipeline, self.data, settings.count, self.config.sample)
            options = evaluator.Options(settings.metrics or evaluator.quick_metrics(self.data))
            scores = evaluator.evaluate(subject, self.data, options, self.world)
            monitor.scalars(step, {f"scores/{name}": s["mean"] for name, s in scores.items()})

    def _held_out(self, method: Method) -> dict[str, float]:
        """The same test images under the same noise each time."""
        split, sizes = self.data.held_out, (HELD_OUT_BATCH, HELD_OUT_BATCHES)
        losses = []
        for batch in fixed_batches(split, self.config.data, self.method, *sizes, self.world.device):
            if (loss := method.held_out_loss(batch)) is None:
                return {}
            losses.append(float(loss))
        return {"held_out/loss": sum(losses) / len(losses)}

    def _illustrate(self, method: Method) -> list[pictures.Row]:
        """For a generator, the images that `sample --seed 0` makes."""
        device = self.world.device
        empty = Text.pad(self.data.features(np.array([EMPTY_CAPTION]))).to(device)
        captions = np.repeat(self.shown, self.shown_samples.shape[1])
        batch = Batch(
            to_signed(hardware.upload(self.data.train.images(self.shown_samples.ravel()), device)),
            Text.pad(self.data.features(captions)).to(device),
            torch.full((len(captions),), NO_LABEL, device=device),
            empty,
            seeds.Noise.for_images(image_seeds(self.data.strings(captions), 0), device),
        )
        pixels = to_pixels(method.illustrate(batch, self.config.sample)).cpu().numpy()
        rows = np.split(pixels, len(self.shown))
        return list(zip(self.data.strings(self.shown), rows, strict=True))
