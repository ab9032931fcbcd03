"""KL autoencoders, whose latents the `latent` method then learns to generate."""

import torch
from torch import Tensor

from t2i_dist.config import Sampling
from t2i_dist.data.batch import Batch
from t2i_dist.errors import UserError
from t2i_dist.methods.base import Losses, Method, Phase, Shape
from t2i_dist.models.autoencoder import Autoencoder, AutoencoderSettings
from t2i_dist.models.codec import Codec
from t2i_dist.models.pretrained_codec import PretrainedCodec, PretrainedSettings
from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text


class Autoencoding(Method):
    Settings = AutoencoderSettings
    generates = False

    def __init__(self, settings: AutoencoderSettings, shape: Shape, teacher: None) -> None:
        super().__init__()
        self.settings, self.shape = settings, shape
        self.autoencoder = Autoencoder(settings, shape)
        self.latent_dimensions = self.codec.latent_shape(shape).image
        self.phases = [Phase("autoencoder", self.loss)]

    @property
    def codec(self) -> Codec:
        return self.autoencoder

    def loss(self, batch: Batch) -> Losses:
        noise = batch.noise.image(*self.latent_dimensions)
        decoded, kl = self.autoencoder(batch.images, noise)
        # Overshooting a saturated pixel is free, as it is clipped. That gives clean backgrounds.
        beyond = (batch.images.abs() >= 1) & (decoded * batch.images > 1)
        error = (decoded - batch.images).masked_fill(beyond, 0).square().mean()
        return {"reconstruction": error, "kl": self.settings.kl_weight * kl / batch.images.numel()}

    def held_out_loss(self, batch: Batch) -> Tensor:
        return self.loss(batch)["reconstruction"]

    def illustrate(self, batch: Batch, sampling: Sampling) -> Tensor:
        """Real images, each followed by its reconstruction."""
        real = batch.images[::2]
        decoded = self.codec.decode(self.codec.encode(real), self.shape.sides)
        return torch.stack([real, decoded], 1).flatten(0, 1)

    def sample(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        raise UserError(
            "An autoencoder makes no images from text. Its reconstructions are in its samples/.\n"
            "Build on it with `t2i-dist train --config latent-diffusion teacher=RUN`."
        )


class Pretrained(Method):
    """Stands for someone else's autoencoder. It has no weights of its own, and never trains."""

    Settings = PretrainedSettings
    trains = generates = False

    def __init__(self, settings: PretrainedSettings, shape: Shape, teacher: None) -> None:
        super().__init__()
        self.codec: Codec = PretrainedCodec(settings, shape.channels)
        self.phases = []
