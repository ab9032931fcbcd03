"""How good the EMA is so far: the held-out loss, preview grids and scores."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image

from t2i_dist.data.batch import Batch, to_pixels, to_signed
from t2i_dist.data.prepared import EMPTY_CAPTION, NO_LABEL
from t2i_dist.data.showcase import showcase
from t2i_dist.evaluation import evaluator
from t2i_dist.evaluation.subjects import Generated
from t2i_dist.inference.pipeline import Pipeline, image_seeds
from t2i_dist.methods.base import Method
from t2i_dist.runtime import hardware, pictures, watchdog
from t2i_dist.seeds import ImageNoise
from t2i_dist.text.features import Features, Text
from t2i_dist.training import health, previews, saving, setup
from t2i_dist.training.monitor import Monitor
from t2i_dist.training.trainer import Trainer

HELD_OUT_BATCH, HELD_OUT_BATCHES = 64, 4


class Validator:
    """Where the EMA is sharded, all ranks run the model together, and rank 0 logs the results."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.config, self.world = trainer, trainer.config, trainer.world
        self.data, self.model = trainer.inputs.data, trainer.averaged
        self.takes_part = self.world.leads or trainer.plan.stage > 0
        has_loss = type(trainer.method).held_out_loss is not Method.held_out_loss
        self.intervals = {
            "held_out": self.config.log.held_out_every if has_loss and len(self.data.test) else 0,
            "samples": self.config.log.samples_every,
            "scores": self.config.evaluate.every,
        }

    def due(self, step: int) -> list[str]:
        last = step == self.config.train.steps
        return [n for n, every in self.intervals.items() if every and (last or step % every == 0)]

    def validate(self, step: int, monitor: Monitor, saved: bool) -> None:
        """Log whatever is due at this step. A collective."""
        due = self.due(step)
        if self.takes_part and "held_out" in due:
            monitor.held_out(step, self._held_out())
        if "samples" in due:
            own = self.own_features
            rows = self._preview(own) if self.takes_part else []
            self.world.first(lambda: monitor.picture(step, self._sheet(rows)))
        if "scores" in due and saved:
            with watchdog.slow():
                monitor.scores(step, self._scores(step))

    def check_variety(self, step: int) -> None:
        """Stop an adversarial run whose EMA has collapsed: no loss shows that. A collective."""
        if len(self.trainer.method.phases) < 2 or not self.trainer.method.generates:
            return
        rows = self._preview() if self.takes_part else []

        def collapsed() -> bool:
            made = np.concatenate([images for _, images in rows])
            real = self.data.train.images(self.shown[1].ravel())
            return health.collapsed(made, real, step - self.config.optim.warmup)

        if self.world.first(collapsed):
            raise health.Diverged(
                f"Stopped at step {step:,}: the generator has collapsed, and draws one image "
                "for every caption and seed."
            )

    @cached_property
    def shown(self) -> tuple[np.ndarray, np.ndarray]:
        """Large images cost more to draw, and need fewer to show as much."""
        return showcase(self.data, columns=10 if self.data.shape.pixels <= 64**2 else 4)

    @cached_property
    def own_features(self) -> list[Features]:
        """Of log.prompts. A collective."""
        if not (prompts := self.trainer.inputs.prompts):
            return []
        with watchdog.slow():
            return self.world.first(lambda: previews.encode(prompts, self.data))

    @cached_property
    def real_rows(self) -> list[pictures.Row]:
        return previews.real_rows(self.own_features, self.data)

    @cached_property
    def batches(self) -> list[Batch]:
        sizes = HELD_OUT_BATCH, HELD_OUT_BATCHES, self.world.device
        return list(setup.fixed_batches(self.data.test, self.config.data, self.model, *sizes))

    @torch.no_grad()
    def _held_out(self) -> float | None:
        """The same test images under the same noise each time."""
        fresh = [replace(batch, noise=copy.copy(batch.noise), kept={}) for batch in self.batches]
        with hardware.autocast(self.world.device, self.trainer.plan.bf16):
            losses = [loss for loss in map(self.model.held_out_loss, fresh) if loss is not None]
        return float(torch.stack(losses).mean()) if losses else None

    def _sheet(self, rows: list[pictures.Row]) -> Image.Image:
        return previews.sheet(rows, self.real_rows) if self.own_features else pictures.grid(rows)

    @torch.no_grad()
    def _preview(self, own: Sequence[Features] = ()) -> list[pictures.Row]:
        """For a generator, the images that `sample --seed 0` makes: for the set's captions, or for
        the user's prompts, given their features."""
        data, device = self.data, self.world.device
        shown, samples = self.shown
        prompts = self.trainer.inputs.prompts if own else data.strings(shown)
        features = own or data.features(shown)
        each = [number for number in range(len(prompts)) for _ in samples[0]]
        batch = Batch(
            to_signed(hardware.upload(data.train.images(np.resize(samples, len(each))), device)),
            Text.pad([features[n] for n in each]).to(device),
            torch.full((len(each),), NO_LABEL, device=device),
            Text.pad(data.features(np.array([EMPTY_CAPTION]))).to(device),
            ImageNoise(image_seeds([prompts[n] for n in each], 0), device),
        )
        with hardware.autocast(device, self.trainer.plan.bf16):
            pixels = to_pixels(self.model.illustrate(batch, self.config.sample)).cpu().numpy()
        return list(zip(prompts, np.split(pixels, len(prompts)), strict=True))

    def _scores(self, step: int) -> dict[str, evaluator.Score]:
        """Of the step's checkpoint, as `evaluate` would score it: each rank with a whole model."""
        model, settings = saving.saved_model(self.trainer, step), self.config.evaluate
        pipeline = Pipeline(model, self.world.device)
        subject = Generated(pipeline, self.data, settings.count, self.config.sample)
        options = evaluator.Options(settings.metrics or evaluator.quick_metrics(self.data))
        return evaluator.evaluate(subject, self.data, options, self.world)
