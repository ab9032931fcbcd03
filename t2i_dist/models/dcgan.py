"""DCGAN's generator and discriminator, conditioned on a vector, for images of any size."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from t2i_dist.models.layers import Conv, Linear

WIDEST = 8  # times the base width


def _levels(size: int, smallest: int) -> int:
    """How many halvings bring `size` down to `smallest` or under."""
    return max(1, (-(-size // smallest) - 1).bit_length())


class Generator(nn.Module):
    """A code [B, inputs] to an image in [-1, 1]. The first map is at most `smallest` wide."""

    def __init__(self, inputs: int, size: int, channels: int, width: int, smallest: int) -> None:
        super().__init__()
        levels = _levels(size, smallest)
        self.sides = [-(-size // 2**level) for level in range(levels, -1, -1)]
        widths = [width * min(2**level, WIDEST) for level in reversed(range(levels))]
        # The same as a transposed convolution on a 1×1 map, and faster.
        self.project = Linear(inputs, self.sides[0] ** 2 * widths[0], bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in widths)
        self.convs = nn.ModuleList(
            Conv(a, b, 4, 2, transposed=True, bias=level == levels - 1)
            for level, (a, b) in enumerate(zip(widths, [*widths[1:], channels], strict=True))
        )

    def forward(self, code: Tensor) -> Tensor:
        x = self.project(code).unflatten(1, (self.sides[0], self.sides[0], -1)).permute(0, 3, 1, 2)
        for norm, conv, side in zip(self.norms, self.convs, self.sides[1:], strict=True):
            x = conv(F.relu_(norm(x)))[..., :side, :side]
        return x.float().tanh()


class Discriminator(nn.Module):
    """An image and a condition [B, condition] to a logit [B], and the features behind it.

    The condition is either joined to the last features, as in the paper, or multiplied with them
    (Miyato and Koyama's projection), which lets a linear head tell if the two belong together.
    """

    def __init__(
        self,
        condition: int,
        size: int,
        channels: int,
        width: int,
        *,
        smallest: int = 4,
        head: Literal["join", "project"] = "project",
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for level in range(_levels(size, smallest)):
            outputs, normed = width * min(2**level, WIDEST), batch_norm and level > 0
            layers.append(Conv(channels, outputs, 3 if size % 2 else 4, 2, 1, bias=not normed))
            layers += [nn.BatchNorm2d(outputs)] * normed + [nn.LeakyReLU(0.2, inplace=True)]
            size, channels = -(-size // 2), outputs
        self.body = nn.Sequential(*layers)
        features = size**2 * channels
        self.embed = Linear(features, condition, bias=False) if head == "project" else None
        # The same as a convolution over the whole last map.
        self.judge = Linear(features + (0 if self.embed else condition), 1)

    def forward(self, image: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(image).permute(0, 2, 3, 1).flatten(1)
        if self.embed is None:
            return self.judge(torch.cat([features, condition], 1))[:, 0].float(), features
        match = (self.embed(features).float() * condition).sum(1) / condition.shape[1] ** 0.5
        return self.judge(features)[:, 0] + match, features
