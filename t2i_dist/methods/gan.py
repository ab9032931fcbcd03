"""A conditional DCGAN, with the non-saturating loss: the paper's, or one that keeps its modes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from t2i_dist.config import Sampling, Weight, Width
from t2i_dist.data.batch import Batch
from t2i_dist.errors import UserError
from t2i_dist.methods.base import Losses, Method, Phase, Shape
from t2i_dist.methods.projected import AdversarySettings, ProjectedAdversary, ProjectedSettings
from t2i_dist.models.dcgan import Discriminator, Generator, Logits
from t2i_dist.models.layers import Conv, Linear
from t2i_dist.models.perception import Perceive
from t2i_dist.models.projected import ModulatedGenerator
from t2i_dist.models.text_reader import Conditioned, PooledReader, TextReader
from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text


class DiscriminatorSettings(AdversarySettings):
    discriminator_hidden: Annotated[int, Field(ge=0, le=8192)] = 192  # a dense layer; 0 for none
    discriminator_norm: bool = False  # BatchNorm in the discriminator
    discriminator_rate: Annotated[float, Field(gt=0)] = 0.35  # times the optimizer's rates
    lean: bool = True  # do no convolution at full resolution
    # join the text to the last features, or project onto it
    head: Literal["join", "project"] = "project"
    group: Annotated[int, Field(ge=1, le=64)] = 5  # images whose variety is judged together
    instance_noise: Weight = 0.45  # the deviation of noise on all that the discriminator sees
    feature_weight: Weight = 0.0  # L2 between the batch-mean features of fake and real images


class GanSettings(DiscriminatorSettings, ProjectedSettings):
    projected: bool = False  # the discriminator of projected.py, and the generator that suits it
    width: Width = 24  # channels of the generator's last layer
    noise_width: Width = 48  # numbers of noise that the generator is given
    text: Literal["tokens", "pooled"] = "tokens"  # read each token, or only the pooled vector
    text_width: Width = 64  # of the caption's summary
    text_scale: Weight = 0.15  # in the generator, where text that drowns the noise collapses modes
    pixel_weight: Weight = 0.0  # L1 between a fake and a real image of its caption
    # For this share of the steps, the generator learns from `pixel_weight` alone. Such steps are
    # cheap, and teach it what each caption shows.
    regression_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    initial_std: Weight = 0.0  # of all weights; 0 scales each layer's by its inputs


class Adversary(nn.Module):
    """The discriminator with both sides' losses.

    It is given the generator's `summary` of the captions, if any. Where they hold more than a
    label, it reads them itself too, so that the generator cannot hide what it finds hard to draw.
    """

    def __init__(
        self, settings: DiscriminatorSettings, text_width: int, shape: Shape, reads: bool = False
    ) -> None:
        super().__init__()
        self.settings = settings
        self.reader = PooledReader(text_width, shape.text) if reads or shape.captioned else None
        self.network = Discriminator(
            text_width,
            shape.sides,
            shape.channels,
            settings.discriminator_width,
            lean=settings.lean,
            hidden=settings.discriminator_hidden,
            head=settings.head,
            batch_norm=settings.discriminator_norm,
            group=settings.group,
        )

    def forward(self, images: Tensor, summary: Tensor | None, batch: Batch) -> Logits:
        if deviation := self.settings.instance_noise:
            # Real and fake then overlap, so the discriminator's gradient stays of use.
            images = images.add(batch.noise.image(*images.shape[1:]), alpha=deviation)
        conditions = [] if summary is None else [summary]
        conditions += [] if self.reader is None else [self.reader(batch.text).summary]
        return self.network(images, sum(conditions))

    def loss(self, fakes: Tensor, summary: Tensor | None, batch: Batch) -> Losses:
        real, fake = self(batch.images, summary, batch), self(fakes, summary, batch)
        losses = {"discriminator": real.loss_against(fake)}
        if real.matches is not None and (weight := self.settings.matching_weight):
            losses["matching"] = weight * real.matching_loss()
        return losses

    def generator_loss(self, fakes: Tensor, summary: Tensor | None, batch: Batch) -> Losses:
        fake = self(fakes, summary, batch)
        losses = {"generator": F.softplus(-fake.realness).mean()}
        if weight := self.settings.feature_weight:
            means = (j.features.float().mean(0) for j in (fake, self(batch.images, summary, batch)))
            losses["features"] = weight * F.mse_loss(*means)
        return losses


class Gan(Method):
    Settings = GanSettings
    sampler_options = ()

    def __init__(self, settings: GanSettings, shape: Shape, teacher: None) -> None:
        super().__init__()
        self.settings, width, pooled = settings, settings.text_width, settings.text == "pooled"
        reader = PooledReader(width, shape.text) if pooled else TextReader(width, shape)
        sizes = settings.noise_width + width, shape.sides, shape.channels, settings.width
        if settings.regression_share and not settings.pixel_weight:
            raise UserError("model.regression_share needs a model.pixel_weight above 0.")
        self.discriminator: Adversary | ProjectedAdversary
        if settings.projected:
            if pooled:
                raise UserError("model.projected=true needs model.text=tokens.")
            self.generator = Conditioned(reader, ModulatedGenerator(*sizes))
            self.discriminator = ProjectedAdversary(settings, width, shape)
        else:
            self.generator = Conditioned(reader, Generator(*sizes, settings.lean))
            self.discriminator = Adversary(settings, width, shape, reads=pooled)
        for layer in self.modules():
            if settings.initial_std and isinstance(layer, Conv | Linear):
                nn.init.normal_(layer.weight, std=settings.initial_std)
        # The generator goes first, so that one forward pass makes the fakes for both.
        self.phases = [
            Phase("generator", self.generator_loss),
            Phase(
                "discriminator",
                self.discriminator_loss,
                rate=settings.discriminator_rate,
                start=settings.regression_share,
            ),
        ]

    @classmethod
    def uses_resnet(cls, values: Mapping[str, Any]) -> bool:
        return values["projected"]

    def take_resnet(self, perceive: Perceive) -> None:
        self.discriminator.perceive = perceive

    def calibrate(self, batch: Batch) -> None:
        super().calibrate(batch)
        if isinstance(self.discriminator, ProjectedAdversary):
            self.discriminator.calibrate(batch.images)

    def generate(self, summary: Tensor, noise: Noise) -> Tensor:
        code = [noise.normal(self.settings.noise_width), summary * self.settings.text_scale]
        return self.generator(torch.cat(code, 1))

    def generator_loss(self, batch: Batch) -> Losses:
        conditioning = self.generator.reader(batch.text)
        fakes = self.generate(conditioning.summary, batch.noise)
        summary = conditioning.summary.detach() if self.settings.text == "tokens" else None
        batch.kept.update(fakes=fakes.detach(), summary=summary)
        regressing = batch.resting and self.settings.regression_share
        losses = {} if regressing else self.discriminator.generator_loss(fakes, summary, batch)
        if self.settings.pixel_weight:
            losses["pixels"] = self.settings.pixel_weight * F.l1_loss(fakes, batch.images)
        return losses | conditioning.label_loss(batch.labels)

    def discriminator_loss(self, batch: Batch) -> Losses:
        if isinstance(self.discriminator, ProjectedAdversary):
            return self.discriminator.loss(batch)
        return self.discriminator.loss(batch.kept["fakes"], batch.kept["summary"], batch)

    def sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        return self.generate(self.generator.reader(text).summary, noise)
