"""What a latent method knows of the network between pixels and latents."""

from typing import Protocol

from torch import Tensor

from t2i_dist.data.shape import Shape
from t2i_dist.models.layers import Sides


class Codec(Protocol):
    """Frozen, and tied to no one set: it takes images of any size."""

    def latent_shape(self, shape: Shape) -> Shape:
        """Raises UserError for images that it cannot encode."""

    def encode(self, images: Tensor) -> Tensor:
        """[B, C, H, W] in [-1, 1] to latents, with no randomness."""

    def decode(self, latents: Tensor, sides: Sides) -> Tensor:
        """To images of that height and width, in about [-1, 1]."""
