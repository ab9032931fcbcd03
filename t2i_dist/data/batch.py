"""What a method's loss is given, and the range of its pixels."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text


@dataclass
class Batch:
    """One rank's rows of a step, on its device."""

    images: Tensor  # [B, C, H, W] in [-1, 1], or the method's latents
    text: Text
    labels: Tensor  # [B]; -1 where there is none, or the caption was dropped
    empty: Text  # the empty caption, in one row
    noise: Noise
    kept: dict[str, Any] = field(default_factory=dict)  # what a phase leaves for the next
    resting: tuple[str, ...] = ()  # the networks whose phases do not run in this step


def to_signed(pixels: Tensor) -> Tensor:
    """uint8 [B, H, W, C] to float [B, C, H, W] in [-1, 1], in channels-last memory."""
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1


def to_pixels(images: Tensor) -> Tensor:
    """The inverse of `to_signed`."""
    return ((images.float() + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
