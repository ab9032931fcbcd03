"""A small convolutional autoencoder, which halves an image until its side is short enough."""

from itertools import pairwise
from typing import Annotated

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from t2i_dist.config import Section, Weight, Width
from t2i_dist.models.layers import Conv, halvings


class AutoencoderSettings(Section):
    width: Width = 16  # at half resolution; it doubles at each lower one
    widest: Width = 128
    latent_side: Annotated[int, Field(ge=2, le=128)] = 8  # at most
    latent_channels: Annotated[int, Field(ge=1, le=64)] = 4
    kl_weight: Weight = 1e-3  # both terms are summed over their elements


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.SiLU(), Conv(width, width), nn.SiLU(), Conv(width, width, gain=0.3))

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class Autoencoder(nn.Module):
    def __init__(self, size: int, channels: int, settings: AutoencoderSettings) -> None:
        super().__init__()
        levels = halvings(size, settings.latent_side)
        self.size, self.latent_side = size, -(-size // 2**levels)
        self.padding = self.latent_side * 2**levels - size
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
        mean, log_variance = self.encode(images)
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return self.decode(mean + (log_variance / 2).exp() * noise), kl

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log of the variance of the latents [B, latent_channels, side, side]."""
        mean, log_variance = self.encoder(F.pad(images, (0, self.padding) * 2)).float().chunk(2, 1)
        return mean, (log_variance - 4).clamp(-20, 10)  # little noise at the start

    def decode(self, latents: Tensor) -> Tensor:
        """About [-1, 1]."""
        return self.decoder(latents)[..., : self.size, : self.size].float()
