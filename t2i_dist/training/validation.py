"""How good the EMA is so far: the held-out loss, preview grids and scores."""

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from t2i_dist.data.batch import Batch, to_pixels, to_signed
from t2i_dist.data.prepared import EMPTY_CAPTION, NO_LABEL
from t2i_dist.data.showcase import showcase
from t2i_dist.evaluation import evaluator
from t2i_dist.evaluation.subjects import Generated
from t2i_dist.inference.pipeline import Pipeline, image_seeds
from t2i_dist.methods.base import Method
from t2i_dist.runtime import hardware, pictures, watchdog
from t2i_dist.seeds import ImageNoise
from t2i_dist.text.features import Text
from t2i_dist.training import export, health, setup
from t2i_dist.training.monitor import Monitor
from t2i_dist.training.trainer import Trainer

HELD_OUT_BATCH, HELD_OUT_BATCHES = 64, 4


class Validator:
    """Rank 0 keeps one copy of the model on its device, and loads the EMA into it each time."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.config, self.world = trainer, trainer.config, trainer.world
        self.data = trainer.inputs.data
        has_loss = type(trainer.method).held_out_loss is not Method.held_out_loss
        self.intervals = {
            "held_out": self.config.log.held_out_every if has_loss and len(self.data.test) else 0,
            "samples": self.config.log.samples_every,
            "scores": self.config.evaluate.every,
        }

    def due(self, step: int) -> list[str]:
        last = step == self.config.train.steps
        return [n for n, every in self.intervals.items() if every and (last or step % every == 0)]

    def validate(self, step: int, monitor: Monitor) -> None:
        """Log whatever is due at this step. A collective."""
        due, weights = self.due(step), self.trainer.averaged()
        with self.world.together(), torch.no_grad():
            if self.world.leads and due != ["scores"]:
                self.model.load_state_dict(weights, strict=False)
                if "held_out" in due:
                    monitor.scalars(step, self._held_out())
                if "samples" in due:
                    monitor.picture(step, pictures.grid(self._preview()))
        if "scores" in due:
            with watchdog.slow():
                monitor.scalars(step, self._scores(weights, step))

    def check_variety(self, step: int) -> None:
        """Stop an adversarial run whose EMA has collapsed: no loss shows that. A collective."""
        if len(self.trainer.method.phases) < 2 or not self.trainer.method.generates:
            return
        weights = self.trainer.averaged()

        @torch.no_grad()
        def collapsed() -> bool:
            self.model.load_state_dict(weights, strict=False)
            made = np.concatenate([images for _, images in self._preview()])
            real = self.data.train.images(showcase(self.data)[1].ravel())
            return health.collapsed(made, real, step - self.config.optim.warmup)

        if self.world.first(collapsed):
            raise health.Diverged(
                f"Stopped at step {step:,}: the generator has collapsed, and draws one image "
                "for every caption and seed."
            )

    @cached_property
    def model(self) -> Method:
        return setup.build_method(self.config, self.trainer.inputs, self.world.device, fresh=False)

    @cached_property
    def batches(self) -> list[Batch]:
        sizes = HELD_OUT_BATCH, HELD_OUT_BATCHES, self.world.device
        return list(setup.fixed_batches(self.data.test, self.config.data, self.model, *sizes))

    def _held_out(self) -> dict[str, float]:
        """The same test images under the same noise each time."""
        fresh = [replace(batch, noise=copy.copy(batch.noise), kept={}) for batch in self.batches]
        with hardware.autocast(self.world.device, self.trainer.plan.bf16):
            losses = [loss for loss in map(self.model.held_out_loss, fresh) if loss is not None]
        return {"held_out/loss": float(torch.stack(losses).mean())} if losses else {}

    def _preview(self) -> list[pictures.Row]:
        """For a generator, the images that `sample --seed 0` makes."""
        data, device = self.data, self.world.device
        shown, samples = showcase(data)
        captions = np.repeat(shown, samples.shape[1])
        batch = Batch(
            to_signed(hardware.upload(data.train.images(samples.ravel()), device)),
            Text.pad(data.features(captions)).to(device),
            torch.full((len(captions),), NO_LABEL, device=device),
            Text.pad(data.features(np.array([EMPTY_CAPTION]))).to(device),
            ImageNoise(image_seeds(data.strings(captions), 0), device),
        )
        with hardware.autocast(device, self.trainer.plan.bf16):
            pixels = to_pixels(self.model.illustrate(batch, self.config.sample)).cpu().numpy()
        return list(zip(data.strings(shown), np.split(pixels, len(shown)), strict=True))

    def _scores(self, weights: dict[str, torch.Tensor], step: int) -> dict[str, float]:
        """Of the very model file that the run would export, as `evaluate` would score it."""
        trainer, settings = self.trainer, self.config.evaluate
        model = self.world.first(
            lambda: export.to_model_file(self.config, trainer.inputs, trainer.method, weights, step)
        )
        pipeline = Pipeline(model, self.world.device)
        subject = Generated(pipeline, self.data, settings.count, self.config.sample)
        options = evaluator.Options(settings.metrics or evaluator.quick_metrics(self.data))
        scores = evaluator.evaluate(subject, self.data, options, self.world)
        return {f"scores/{name}": score["mean"] for name, score in scores.items()}
