"""What a diffusion method knows of the network that denoises."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from t2i_dist.config import Section, Width
from t2i_dist.data.shape import Shape
from t2i_dist.models.text_reader import Conditioning, Reader, TextReader


class BackboneSettings(Section):
    """A backbone's part of the recipe's `model.*`."""

    text_width: Width = 64  # of the conditioning's summary and context


class Backbone(nn.Module):
    """Predicts the clean image. Subclasses are built as `Backbone(settings, shape)`.

    Any module in it can ask three things of the engine, by attributes of its own:
    `muon_weights` names those of its parameters that Muon trains, each as a matrix
    [first dimension, the rest]; `zero3_leaf = True` has ZeRO stage 3 gather all the parameters
    below it at once, for a `forward` that uses its children's weights directly; and if it has
    `recompute`, the trainer sets that when memory is short, for activation checkpointing.
    """

    Settings: ClassVar[type[BackboneSettings]] = BackboneSettings
    any_size: ClassVar[bool] = False  # it takes other heights and widths than it was built for
    mean: Tensor  # [C, 1, 1]: the data's, which is the best first guess

    def __init__(self, settings: BackboneSettings, shape: Shape) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape.channels, 1, 1))

    @classmethod
    def reader(cls, settings: BackboneSettings, shape: Shape) -> Reader:
        """What makes its conditioning."""
        return TextReader(settings.text_width, shape, gain=0.1)

    @classmethod
    def weakened(cls, settings: Any) -> BackboneSettings:
        """The settings of the network that guides it by its mistakes."""
        return settings

    def calibrate(self, images: Tensor) -> None:
        """Measure a large batch of what it will denoise, before the first step."""
        self.mean.copy_(images.double().mean((0, 2, 3))[:, None, None])

    def weigh(self, errors: Tensor, time: Tensor) -> Tensor:
        """A prediction's errors, as the loss should count them."""
        return errors

    def forward(self, noisy: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        """[B, C, H, W] from the same shape, and times [B] from 0 (clean) to 1 (pure noise)."""
        raise NotImplementedError
