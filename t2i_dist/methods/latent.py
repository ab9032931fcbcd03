"""Latent diffusion: flow matching on an autoencoder's normalised latents."""

from dataclasses import replace

import torch
from torch import Tensor

from t2i_dist.config import Sampling
from t2i_dist.data.batch import Batch
from t2i_dist.errors import UserError
from t2i_dist.methods.autoencoding import Autoencoding
from t2i_dist.methods.base import Losses, Shape
from t2i_dist.methods.flow import Flow, FlowSettings
from t2i_dist.models.codec import Codec
from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text

DEVIATION = 0.7  # of the normalised latents: about that of pixels, so the same times suit both


class Latent(Flow):
    teachers = ("autoencoder",)
    training_only = ("teacher.autoencoder.encoder",)
    shares_teachers_data = False
    bound = torch.inf

    def __init__(self, settings: FlowSettings, shape: Shape, teacher: Autoencoding) -> None:
        if settings.perceptual_weight:
            raise UserError("model.perceptual_weight is for pixels, and not for latents.")
        super().__init__(settings, teacher.codec.latent_shape(shape), None)
        self.teacher, self.sides = teacher, shape.sides
        self.encode = self.codec.encode
        self.denoiser.register_buffer("latent_mean", torch.zeros(self.shape.image))
        self.denoiser.register_buffer("latent_scale", torch.ones(()))

    @property
    def codec(self) -> Codec:
        return self.teacher.codec

    @property
    def _statistics(self) -> tuple[Tensor, Tensor]:
        return self.denoiser.get_buffer("latent_mean"), self.denoiser.get_buffer("latent_scale")

    def _normalised(self, batch: Batch) -> Batch:
        mean, scale = self._statistics
        return replace(batch, images=(batch.images - mean) * scale)

    def calibrate(self, batch: Batch) -> None:
        mean, scale = self._statistics
        mean.copy_(batch.images.double().mean(0))
        scale.copy_(DEVIATION / (batch.images - mean).double().std().clamp(min=1e-3))
        super().calibrate(self._normalised(batch))

    def loss(self, batch: Batch) -> Losses:
        return super().loss(self._normalised(batch))

    def sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        mean, scale = self._statistics
        latents = super().sample(text, negative, noise, sampling)
        return self.codec.decode(latents / scale + mean, self.sides)
