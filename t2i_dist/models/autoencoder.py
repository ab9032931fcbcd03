"""A small convolutional autoencoder, which halves an image until its side is short enough."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from t2i_dist.config import Section, Weight, Width
from t2i_dist.data.shape import Shape
from t2i_dist.errors import UserError
from t2i_dist.models.layers import Conv, crop, halvings, pad_to_multiple, shrunk


class AutoencoderSettings(Section):
    width: Width = 16  # at half resolution; it doubles at each lower one
    widest: Width = 128  # the most channels that a level has
    latent_side: Annotated[int, Field(ge=2, le=128)] = 8  # at most
    latent_channels: Annotated[int, Field(ge=1, le=64)] = 4  # channels of the latents
    kl_weight: Weight = 1e-3  # both terms are summed over their elements


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.SiLU(), Conv(width, width), nn.SiLU(), Conv(width, width, gain=0.3))

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class Autoencoder(nn.Module):
    """A `Codec`. The `shape` that it is trained on fixes how often it halves an image."""

    def __init__(self, settings: AutoencoderSettings, shape: Shape) -> None:
        super().__init__()
        levels, channels = halvings(shape.sides, settings.latent_side), shape.channels
        self.factor, self.channels = 2**levels, channels
        self.latent_channels = settings.latent_channels
        widths = [min(settings.width * 2**level, settings.widest) for level in range(levels)]
        down: list[nn.Module] = [Conv(channels, widths[0], 4, 2)]
        up: list[nn.Module] = [nn.SiLU(), Conv(widths[0], 4 * channels), nn.PixelShuffle(2)]
        for upper, lower in pairwise(widths):
            down += [nn.SiLU(), Conv(upper, lower, 3, 2, gain=1.5)]
            up[:0] = [Conv(lower, upper, 2, 2, 0, transposed=True), Residual(upper)]
        lowest, codes = widths[-1], settings.latent_channels
        self.encoder = nn.Sequential(*down, Residual(lowest), Conv(lowest, 2 * codes, 1))
        self.decoder = nn.Sequential(Conv(codes, lowest), Residual(lowest), *up)

    def forward(self, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The reconstruction from a drawn latent, and the KL divergence, summed over the batch."""
        mean, log_variance = self.posterior(images)
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return self.decode(mean + (log_variance / 2).exp() * noise, images.shape[2:]), kl

    def latent_shape(self, shape: Shape) -> Shape:
        if shape.channels != self.channels:
            raise UserError(
                f"The autoencoder takes images with {self.channels} channel(s), and the set's "
                f"have {shape.channels}. Prepare the set with --channels {self.channels}."
            )
        height, width = shrunk(shape.sides, self.factor)
        return replace(shape, height=height, width=width, channels=self.latent_channels)

    def posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log of the variance of the latents [B, latent_channels, h, w]."""
        mean, log_variance = self.encoder(pad_to_multiple(images, self.factor)).float().chunk(2, 1)
        return mean, (log_variance - 4).clamp(-20, 10)  # little noise at the start

    def encode(self, images: Tensor) -> Tensor:
        return self.posterior(images)[0]

    def decode(self, latents: Tensor, sides: Sequence[int]) -> Tensor:
        return crop(self.decoder(latents), sides).float()
