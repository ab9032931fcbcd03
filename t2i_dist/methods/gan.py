"""A conditional DCGAN, with the non-saturating loss: the paper's, or one that keeps its modes."""

from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from t2i_dist.config import Sampling, Section, Weight, Width
from t2i_dist.data.loader import Batch
from t2i_dist.methods.base import Losses, Method, Phase, Shape
from t2i_dist.models.dcgan import Discriminator, Generator
from t2i_dist.models.layers import Conv, Linear
from t2i_dist.models.text_reader import PooledReader, TextReader
from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text


class GanSettings(Section):
    noise_width: Width = 64
    text_width: Width = 64
    text: Literal["tokens", "pooled"] = "tokens"
    text_scale: Weight = 0.5  # in the generator, where text that drowns the noise collapses modes
    width: Width = 32
    discriminator_width: Width = 32
    smallest_map: Annotated[int, Field(ge=2, le=16)] = 8
    head: Literal["join", "project"] = "project"
    discriminator_norm: bool = False
    discriminator_rate: Annotated[float, Field(gt=0)] = 1.0
    instance_noise: Weight = 0.3  # the deviation of noise on all that the discriminator sees
    pixel_weight: Weight = 0.0  # L1 between a fake and a real image of its caption
    feature_weight: Weight = 0.0  # L2 between the discriminator's batch-mean features
    initial_std: Weight = 0.0  # of all weights; 0 scales each layer's by its inputs


class Conditioned(nn.Module):
    """A network with a reader of its own."""

    def __init__(self, network: nn.Module, settings: GanSettings, shape: Shape) -> None:
        super().__init__()
        self.network = network
        self.reader: nn.Module = (
            TextReader(settings.text_width, len(shape.classes))
            if settings.text == "tokens"
            else PooledReader(settings.text_width)
        )
        for layer in self.modules():
            if settings.initial_std and isinstance(layer, Conv | Linear):
                nn.init.normal_(layer.weight, std=settings.initial_std)


def build_discriminator(settings: GanSettings, shape: Shape) -> Conditioned:
    network = Discriminator(
        settings.text_width,
        shape.size,
        shape.channels,
        settings.discriminator_width,
        smallest=settings.smallest_map,
        head=settings.head,
        batch_norm=settings.discriminator_norm,
    )
    return Conditioned(network, settings, shape)


def judged_real(logits: Tensor) -> Tensor:
    """Binary cross-entropy against "real", on logits."""
    return F.softplus(-logits.float()).mean()


def roughen(images: Tensor, deviation: float, noise: Noise) -> Tensor:
    """Instance noise: real and fake overlap, so the discriminator's gradient stays of use."""
    return images.add(noise.image(*images.shape[1:3]), alpha=deviation) if deviation else images


def discriminator_loss(
    discriminator: Conditioned, batch: Batch, fakes: Tensor, deviation: float
) -> Losses:
    reading = discriminator.reader(batch.text)
    real, fake = (
        discriminator.network(roughen(images, deviation, batch.noise), reading.summary)[0]
        for images in (batch.images, fakes)
    )
    labels = {f"discriminator_{k}": v for k, v in reading.label_loss(batch.labels).items()}
    return {"discriminator": judged_real(real) + judged_real(-fake), **labels}


class Gan(Method):
    Settings = GanSettings
    sampler_options = ()

    def __init__(self, settings: GanSettings, shape: Shape, teacher: None) -> None:
        super().__init__()
        self.settings = settings
        inputs = settings.noise_width + settings.text_width
        network = Generator(
            inputs, shape.size, shape.channels, settings.width, settings.smallest_map
        )
        self.generator = Conditioned(network, settings, shape)
        self.discriminator = build_discriminator(settings, shape)
        # The generator goes first, so that one forward pass makes the fakes for both.
        self.phases = [
            Phase("generator", self.generator_loss),
            Phase("discriminator", self.discriminator_loss, rate=settings.discriminator_rate),
        ]

    def generate(self, summary: Tensor, noise: Noise) -> Tensor:
        code = [noise.normal(self.settings.noise_width), summary * self.settings.text_scale]
        return self.generator.network(torch.cat(code, 1))

    def generator_loss(self, batch: Batch) -> Losses:
        settings, judge = self.settings, self.discriminator.network
        reading = self.generator.reader(batch.text)
        fakes = self.generate(reading.summary, batch.noise)
        batch.kept["fakes"] = fakes.detach()
        condition = self.discriminator.reader(batch.text).summary
        logits, features = judge(roughen(fakes, settings.instance_noise, batch.noise), condition)
        losses = {"generator": judged_real(logits), **reading.label_loss(batch.labels)}
        if settings.pixel_weight:
            losses["pixels"] = settings.pixel_weight * F.l1_loss(fakes, batch.images)
        if settings.feature_weight:
            _, real = judge(roughen(batch.images, settings.instance_noise, batch.noise), condition)
            gap = F.mse_loss(features.float().mean(0), real.float().mean(0))
            losses["features"] = settings.feature_weight * gap
        return losses

    def discriminator_loss(self, batch: Batch) -> Losses:
        deviation = self.settings.instance_noise
        return discriminator_loss(self.discriminator, batch, batch.kept["fakes"], deviation)

    def sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        return self.generate(self.generator.reader(text).summary, noise)
