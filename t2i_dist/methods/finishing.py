"""A flow model's last sampling step, trained against a discriminator late in the run.

A small denoiser settles an image's layout well, and its texture badly. So sampling stops at
`TIME`, and the same network, marked by a learned vector, draws the finished image in one call.
"""

import torch
from torch import Tensor, nn

from t2i_dist.data.shape import Shape
from t2i_dist.methods.projected import ProjectedAdversary, ProjectedSettings, cheap_side
from t2i_dist.models.text_reader import Conditioning

TIME, SPREAD = 0.5, 0.1  # it trains on times this far to either side
PIXEL_WEIGHT = 0.5
DISCRIMINATOR_RATE = 2.5  # it starts when the rates have mostly decayed
MARK_GAIN = 8.0  # so that the mark grows large enough within a few dozen steps


def discriminator(text_width: int, shape: Shape) -> ProjectedAdversary:
    """No term compares the images of a batch, so a step is the same on any number of ranks."""
    settings = ProjectedSettings(
        discriminator_width=32,
        perceived_side=cheap_side(shape),
        perceptual_weight=3.0,
        spacing_weight=0,
        matching_weight=0,
        caption_weight=0,
    )
    return ProjectedAdversary(settings, text_width, shape)


class Mark(nn.Module):
    """Adds its vector to the conditioning. Until it has trained, the last step is a plain one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.zeros(width))

    def forward(self, conditioning: Conditioning, strength: float = 1.0) -> Conditioning:
        """A `strength` of 0 changes nothing, but gives the vector the gradient that ZeRO awaits."""
        vector: Tensor = strength * MARK_GAIN * self.vector
        return conditioning._replace(summary=conditioning.summary + vector)
