"""Flow matching: straight paths x(t) = (1 - t) · image + t · noise, from t = 0 to 1.

The backbone predicts the clean image, and the velocity (x - image) / t follows from it. A thin
network need not then carry the noise through its layers (Li and He, "Back to Basics").
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, ClassVar, cast

import torch
from pydantic import Field, create_model
from torch import Tensor, nn

from t2i_dist.config import Sampling, Section, Share, Weight, Whole, suggest, validate
from t2i_dist.data.batch import Batch
from t2i_dist.errors import UserError
from t2i_dist.methods import finishing, samplers
from t2i_dist.methods.base import Losses, Method, Phase, Shape, Source
from t2i_dist.methods.samplers import Denoiser
from t2i_dist.models.backbone import Backbone, BackboneSettings
from t2i_dist.models.backbones import BACKBONES
from t2i_dist.models.layers import Sides
from t2i_dist.models.perception import Perceive
from t2i_dist.models.text_reader import Conditioned, Conditioning
from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text

SMALLEST_DIVISOR = 0.05  # bounds the weight of nearly clean images in the loss


class FlowSettings(BackboneSettings):
    """The chosen backbone adds its own settings to these."""

    backbone: str = "unet"  # unet or transformer
    # Training times are sigmoid(time_mean + time_std · normal); a higher mean is more noise.
    time_mean: float = 0.6
    time_std: Annotated[float, Field(gt=0)] = 0.9  # see time_mean
    # Neighbouring values average noise away. So unless this is 0, the noise in training and
    # sampling is scaled by the side of the backbone's input over this one (Esser et al., 2024).
    unshifted_side: Whole = 0
    # The share of the run, at its end, that also trains the last sampling step: see finishing.py.
    finishing_share: Share = 0.0
    finishing_weight: Weight = 0.25  # of the discriminator's terms in that last step's loss
    # A smaller network trains on one step in this many, for sample.autoguidance. 0 for none.
    weak_every: Whole = 0


@cache
def _settings_with(own: type[Section]) -> type[Section]:
    return create_model("Settings", __base__=(own, FlowSettings))


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def add_noise(images: Tensor, time: Tensor, noise: Noise) -> Tensor:
    return images.lerp(noise.image(*images.shape[1:]), per_image(time))


def denoising_loss(
    network: nn.Module, images: Tensor, time: Tensor, conditioning: Conditioning, noise: Noise
) -> Tensor:
    return velocity_error(network(add_noise(images, time, noise), time, conditioning), images, time)


def velocity_error(predicted: Tensor, images: Tensor, time: Tensor) -> Tensor:
    """The mean squared error of the velocity that a predicted clean image implies."""
    return _as_velocity(predicted - images, time)


def _as_velocity(errors: Tensor, time: Tensor) -> Tensor:
    return (errors / per_image(time.clamp(min=SMALLEST_DIVISOR))).square().mean()


class Flow(Method):
    Settings = FlowSettings
    training_only: ClassVar[tuple[str, ...]] = ("discriminator",)
    varies = True
    bound = 1.0  # of clean values

    @classmethod
    def parse_settings(cls, values: Mapping[str, Any]) -> Section:
        name = str(values.get("backbone", FlowSettings().backbone))
        if name not in BACKBONES:
            raise UserError(f"There is no backbone {name}. {suggest(name, list(BACKBONES))}")
        return validate(_settings_with(BACKBONES[name].Settings), values, "model.")

    def __init__(self, settings: FlowSettings, shape: Shape, teacher: None) -> None:
        super().__init__()
        self.settings, self.shape = settings, shape
        kind = BACKBONES[settings.backbone]
        self.denoiser = Conditioned(kind.reader(settings, shape), kind(settings, shape))
        self.sampler_options = (*self.sampler_options, *["size"] * kind.any_size)
        self.phases = [Phase("denoiser", self.loss)]
        for name in ("finishing_share", "weak_every"):
            if kind.any_size and getattr(settings, name):
                raise UserError(f"The {settings.backbone} takes no model.{name}.")
        self.discriminator = self.weak = None
        if settings.weak_every:
            smaller = kind.weakened(settings)
            self.weak = Conditioned(kind.reader(smaller, shape), kind(smaller, shape))
            self.phases.append(Phase("weak", self.weak_loss, settings.weak_every))
            self.sampler_options = (*self.sampler_options, "autoguidance")
        if share := settings.finishing_share:
            self.denoiser.add_module("mark", finishing.Mark(settings.text_width))
            self.discriminator = finishing.discriminator(settings.text_width, shape)
            rate, loss = finishing.DISCRIMINATOR_RATE, self.discriminator.loss
            self.phases.append(Phase("discriminator", loss, 1, rate, 1 - share, momentum=0.2))

    @property
    def backbone(self) -> Backbone:
        return cast(Backbone, self.denoiser.network)

    @classmethod
    def takes_any_size(cls, values: Mapping[str, Any]) -> bool:
        return BACKBONES[values["backbone"]].any_size

    @classmethod
    def uses_resnet(cls, values: Mapping[str, Any]) -> bool:
        return bool(values["finishing_share"])

    def take_resnet(self, perceive: Perceive) -> None:
        assert self.discriminator is not None
        self.discriminator.perceive = perceive

    def condition(self, text: Text) -> Conditioning:
        return self.denoiser.reader(text)

    def calibrate(self, batch: Batch) -> None:
        super().calibrate(batch)
        self.backbone.calibrate(batch.images)
        if self.weak:
            cast(Backbone, self.weak.network).calibrate(batch.images)
        if self.discriminator:
            self.discriminator.calibrate(batch.images)

    def shift(self, sides: Sequence[int]) -> float:
        unshifted = self.settings.unshifted_side
        return math.sqrt(math.prod(sides)) / unshifted if unshifted else 1

    def times(self, noise: Noise, sides: Sequence[int] | None = None) -> Tensor:
        mean = self.settings.time_mean + math.log(self.shift(sides or self.shape.sides))
        return (mean + self.settings.time_std * noise.normal()).sigmoid()

    def drawn_sides(self, sampling: Sampling) -> Sides:
        """Of what the backbone is given."""
        return sampling.size[::-1] if sampling.size else self.shape.sides

    def loss(self, batch: Batch) -> Losses:
        conditioning = self.condition(batch.text)
        time = self.times(batch.noise, batch.images.shape[2:])
        if self.discriminator and "discriminator" not in batch.resting:
            losses = self._with_finishing(batch, time, conditioning)
        else:
            noisy = add_noise(batch.images, time, batch.noise)
            clean = self.denoiser(noisy, time, self._marked(conditioning, 0))
            losses = {"flow": self._error(clean, batch.images, time)}
        return losses | conditioning.label_loss(batch.labels)

    def weak_loss(self, batch: Batch) -> Losses:
        assert self.weak is not None
        conditioning, time = self.weak.reader(batch.text), self.times(batch.noise)
        clean = self.weak(add_noise(batch.images, time, batch.noise), time, conditioning)
        reading = sum(conditioning.label_loss(batch.labels).values())
        return {"weak": self._error(clean, batch.images, time) + reading}

    def _error(self, predicted: Tensor, images: Tensor, time: Tensor) -> Tensor:
        return _as_velocity(self.backbone.weigh(predicted - images, time), time)

    def _marked(self, conditioning: Conditioning, strength: float) -> Conditioning:
        if not self.discriminator:
            return conditioning
        return self.denoiser.get_submodule("mark")(conditioning, strength)

    def _with_finishing(self, batch: Batch, time: Tensor, conditioning: Conditioning) -> Losses:
        """Both kinds of step go through the network in one call, as ZeRO stage 3 needs."""
        assert self.discriminator is not None
        images, noise, count = batch.images, batch.noise, len(time)
        noisy = add_noise(images, time, noise)
        last = finishing.TIME + finishing.SPREAD * (2 * noise.uniform() - 1)
        both = zip(conditioning[:3], self._marked(conditioning, 1)[:3], strict=True)
        summary, context, mask = map(torch.cat, both)
        clean, fakes = self.denoiser(
            torch.cat([noisy, add_noise(images, last, noise)]),
            torch.cat([time, last]),
            Conditioning(summary, context, mask, None),
        ).split(count)
        fooled = self.discriminator.generator_loss(fakes, conditioning.summary.detach(), batch)
        return {
            "flow": self._error(clean, images, time),
            "pixels": finishing.PIXEL_WEIGHT * velocity_error(fakes, images, last),
            **{name: self.settings.finishing_weight * term for name, term in fooled.items()},
        }

    def held_out_loss(self, batch: Batch) -> Tensor:
        return self.loss(replace(batch, resting=("discriminator",)))["flow"]

    def guided(self, text: Text, negative: Text, sampling: Sampling) -> Denoiser:
        """The model as a sampler calls it, with guidance."""

        def given(network: Conditioned, captions: Text) -> Denoiser:
            conditioning = network.reader(captions).expand(len(text.mask))._replace(memo={})
            return lambda x, time: network(x, x.new_full((len(x),), time), conditioning)

        own, against = given(self.denoiser, text), given(self.denoiser, negative)
        denoise = samplers.guided(own, against, self.weak and given(self.weak, text), sampling)
        return lambda x, time: denoise(x, time).clamp(-self.bound, self.bound)

    def solve(
        self,
        denoise: Denoiser,
        text: Text,
        noise: Noise,
        sampling: Sampling,
        source: Source | None = None,
    ) -> Tensor:
        """A `temperature` a little above 1 gives back the variety that guidance takes.

        A `source` joins the path at its strength, and takes that share of the steps (SDEdit).
        """
        sides, first = self.drawn_sides(sampling), source.strength if source else 1
        x, shift = (
            sampling.temperature * noise.image(self.shape.channels, *sides),
            self.shift(sides),
        )
        if source:
            x = x.lerp(source.image.to(x.dtype), 1 - samplers.shifted(first, shift))
        finishes = bool(self.discriminator) and first >= finishing.TIME - finishing.SPREAD
        last = min(first, finishing.TIME * finishes)
        if steps := math.ceil(sampling.steps * ((first - last) / (1 - last))):
            x = samplers.SOLVERS[sampling.solver](denoise, x, steps, shift, last, first)
        if not finishes:
            return x
        time = x.new_full((len(x),), samplers.shifted(last, shift))
        return self.denoiser(x, time, self._marked(self.condition(text), 1)).clamp(-1, 1)

    def sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        return self.solve(self.guided(text, negative, sampling), text, noise, sampling)

    def vary(
        self, text: Text, negative: Text, noise: Noise, sampling: Sampling, source: Source
    ) -> Tensor:
        return self.solve(self.guided(text, negative, sampling), text, noise, sampling, source)
