"""Discriminator guidance (Kim et al., 2023), for a flow model that stays as it is.

A discriminator learns to tell noised real images from the teacher's noised samples. Its logit is
log p_real(x_t) / p_teacher(x_t), so the logit's gradient is what the teacher's score lacks.
"""

import torch
from torch import Tensor, nn

from t2i_dist.config import Count, Sampling, Section, Width
from t2i_dist.data.batch import Batch, to_pixels, to_signed
from t2i_dist.methods.base import Losses, Method, Phase, Shape, Source
from t2i_dist.methods.flow import Flow, add_noise, per_image
from t2i_dist.methods.samplers import Denoiser
from t2i_dist.models.dcgan import Discriminator, Logits
from t2i_dist.runtime import hardware
from t2i_dist.seeds import ImageNoise, Noise
from t2i_dist.text.features import Text

LAST_TIME = 0.85  # at higher noise real and generated images look alike, and nothing is corrected
MATCHING_WEIGHT = 0.3
UNGUIDED = Sampling(steps=16)


class GuideSettings(Section):
    width: Width = 32  # channels of the discriminator's first layer
    hidden_width: Width = 128  # of the discriminator's dense layer
    pool: Count = 8192  # samples of the teacher, made once


class Pool(nn.Module):
    """The teacher's images with their captions' summaries. As buffers, they are checkpointed."""

    pixels: Tensor
    summaries: Tensor

    def __init__(self, count: int, shape: Shape, text_width: int) -> None:
        super().__init__()
        pixels = torch.zeros(count, *shape.sides, shape.channels, dtype=torch.uint8)
        self.register_buffer("pixels", pixels)
        self.register_buffer("summaries", torch.zeros(count, text_width))


class TimedDiscriminator(nn.Module):
    def __init__(self, settings: GuideSettings, shape: Shape, text_width: int) -> None:
        super().__init__()
        self.pool = Pool(settings.pool, shape, text_width)
        self.network = Discriminator(
            text_width,
            shape.sides,
            shape.channels + 1,
            settings.width,
            hidden=settings.hidden_width,
        )

    def forward(self, noisy: Tensor, time: Tensor, summary: Tensor) -> Logits:
        """The time comes in as one more channel."""
        plane = per_image(2 * time - 1).expand_as(noisy[:, :1])
        return self.network(torch.cat([noisy, plane], 1), summary)


class Guide(Method):
    Settings = GuideSettings
    teachers = ("flow",)
    training_only = ("discriminator.pool",)
    sampler_options = ("steps", "guidance", "negative", "discriminator_guidance")
    varies = True

    def __init__(self, settings: GuideSettings, shape: Shape, teacher: Flow) -> None:
        super().__init__()
        self.shape, self.teacher = shape, teacher
        self.discriminator = TimedDiscriminator(settings, shape, teacher.settings.text_width)
        self.phases = [Phase("discriminator", self.loss)]

    def calibrate(self, batch: Batch) -> None:
        """Fill the pool from the teacher, unguided, since that is the score to be corrected."""
        pool, device = self.discriminator.pool, batch.images.device
        at_once = hardware.inference_batch(device, self.shape.pixels)
        for rows in torch.arange(len(pool.pixels)).split(at_once):
            text = batch.text.take(rows.to(device) % len(batch.images))
            noise = ImageNoise(rows.tolist(), device)
            pool.pixels[rows] = to_pixels(self.teacher.sample(text, batch.empty, noise, UNGUIDED))
            pool.summaries[rows] = self.teacher.condition(text).summary

    def loss(self, batch: Batch) -> Losses:
        pool, noise = self.discriminator.pool, batch.noise
        rows = (noise.uniform() * len(pool.pixels)).long()
        time = LAST_TIME * noise.uniform()
        summary = self.teacher.condition(batch.text).summary
        real = self.discriminator(add_noise(batch.images, time, noise), time, summary)
        made = add_noise(to_signed(pool.pixels[rows]), time, noise)
        fake = self.discriminator(made, time, pool.summaries[rows])
        # Without learning to pick a real image's caption, it stays at chance. Kim et al. start from
        # a classifier.
        return {
            "discriminator": real.loss_against(fake),
            "matching": MATCHING_WEIGHT * real.matching_loss(),
        }

    def guided(self, text: Text, negative: Text, sampling: Sampling) -> Denoiser:
        plain = self.teacher.guided(text, negative, sampling)
        summary = self.teacher.condition(text).summary

        def corrected(x: Tensor, time: float) -> Tensor:
            if time > LAST_TIME:
                return plain(x, time)
            with torch.enable_grad():
                noisy = x.detach().requires_grad_()
                logits = self.discriminator(noisy, x.new_full((len(x),), time), summary).realness
                [gradient] = torch.autograd.grad(logits.sum(), noisy)
            # By Tweedie's formula, a change of score moves the clean image by t² / (1 - t) of it.
            reach = sampling.discriminator_guidance * time**2 / (1 - time)
            return plain(x, time).add(gradient, alpha=reach).clamp(-1, 1)

        return corrected if sampling.discriminator_guidance else plain

    def sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        return self.teacher.solve(self.guided(text, negative, sampling), text, noise, sampling)

    def vary(
        self, text: Text, negative: Text, noise: Noise, sampling: Sampling, source: Source
    ) -> Tensor:
        denoise = self.guided(text, negative, sampling)
        return self.teacher.solve(denoise, text, noise, sampling, source)
