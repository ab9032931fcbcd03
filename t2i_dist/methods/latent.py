"""Latent diffusion: flow matching on an autoencoder's normalised latents."""

from dataclasses import replace

import torch
from torch import Tensor

from t2i_dist.config import Sampling
from t2i_dist.data.batch import Batch
from t2i_dist.errors import UserError
from t2i_dist.methods.autoencoding import Autoencoding, Pretrained
from t2i_dist.methods.base import Losses, Shape, Source
from t2i_dist.methods.flow import Flow, FlowSettings
from t2i_dist.models.codec import Codec
from t2i_dist.models.layers import Sides
from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text

DEVIATION = 0.7  # of the normalised latents: about that of pixels, so the same times suit both


class Latent(Flow):
    teachers = ("autoencoder", "pretrained")
    shares_teachers_data = False
    bound = torch.inf
    has_encoder = True  # model files of earlier releases left that of our own autoencoder out

    def __init__(
        self, settings: FlowSettings, shape: Shape, teacher: Autoencoding | Pretrained
    ) -> None:
        if settings.finishing_share:
            raise UserError("model.finishing_share is for pixels, and not for latents.")
        super().__init__(settings, teacher.codec.latent_shape(shape), None)
        self.teacher, self.pixels = teacher, shape
        self.encode = self.codec.encode
        each = () if self.backbone.any_size else self.shape.image
        self.denoiser.register_buffer("latent_mean", torch.zeros(each))
        self.denoiser.register_buffer("latent_scale", torch.ones(()))

    @property
    def codec(self) -> Codec:
        return self.teacher.codec

    def require_encoder(self) -> None:
        if not self.has_encoder:
            raise UserError(
                "The latent model is of an earlier release, and lacks its autoencoder's encoder.\n"
                "Move its model file away, and repeat its train command to write that anew."
            )

    @property
    def statistics(self) -> tuple[Tensor, Tensor]:
        return self.denoiser.get_buffer("latent_mean"), self.denoiser.get_buffer("latent_scale")

    def _normalise(self, latents: Tensor) -> Tensor:
        mean, scale = self.statistics
        return (latents - mean) * scale

    def normalised(self, batch: Batch) -> Batch:
        return replace(batch, images=self._normalise(batch.images))

    def calibrate(self, batch: Batch) -> None:
        mean, scale = self.statistics
        mean.copy_(batch.images.double().mean(0 if mean.dim() else None))
        scale.copy_(DEVIATION / (batch.images - mean).double().std().clamp(min=1e-3))
        super().calibrate(self.normalised(batch))

    def loss(self, batch: Batch) -> Losses:
        return super().loss(self.normalised(batch))

    def weak_loss(self, batch: Batch) -> Losses:
        return super().weak_loss(self.normalised(batch))

    def _pixels(self, sampling: Sampling) -> Shape:
        width, height = sampling.size or self.pixels.sides[::-1]
        return replace(self.pixels, height=height, width=width)

    def drawn_sides(self, sampling: Sampling) -> Sides:
        return self.codec.latent_shape(self._pixels(sampling)).sides

    def reconstruct(self, images: Tensor) -> Tensor:
        """The best that it could draw them."""
        return self.codec.decode(self.codec.encode(images), self.pixels.sides)

    def decoded(self, latents: Tensor, sampling: Sampling) -> Tensor:
        """From normalised latents to pixels."""
        mean, scale = self.statistics
        return self.codec.decode(latents / scale + mean, self._pixels(sampling).sides)

    def sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        return self.decoded(super().sample(text, negative, noise, sampling), sampling)

    def vary(
        self, text: Text, negative: Text, noise: Noise, sampling: Sampling, source: Source
    ) -> Tensor:
        self.require_encoder()
        encoded = source._replace(image=self._normalise(self.codec.encode(source.image)))
        return self.decoded(super().vary(text, negative, noise, sampling, encoded), sampling)
