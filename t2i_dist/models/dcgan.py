"""DCGAN's generator and discriminator, conditioned on a vector, for images of any size.

A `lean` one does no work at full resolution: it trades pixels for channels, four to one.
"""

import math
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from t2i_dist.models.layers import Conv, Linear, Sides, crop, halvings, shrunk

WIDEST = 8  # times the base width
LARGEST_MAP = 8  # the side at which the convolutions meet the dense layers
SLOPE = 0.2


class Generator(nn.Module):
    """A code [B, inputs] to an image in [-1, 1]."""

    def __init__(self, inputs: int, sides: Sides, channels: int, width: int, lean: bool) -> None:
        super().__init__()
        levels = halvings(sides, LARGEST_MAP)
        self.sides = [shrunk(sides, 2**level) for level in range(levels, -1, -1)]
        widths = [width * min(2**level, WIDEST) for level in reversed(range(levels))]
        # The same as a transposed convolution on a 1×1 map, and faster.
        self.project = Linear(inputs, math.prod(self.sides[0]) * widths[0], bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in widths)
        self.convs = nn.ModuleList(
            Conv(a, b, 4, 2, transposed=True, bias=False) for a, b in pairwise(widths)
        )
        self.convs.append(
            nn.Sequential(Conv(width, 4 * channels), nn.PixelShuffle(2))
            if lean
            else Conv(width, channels, 4, 2, transposed=True)
        )

    def forward(self, code: Tensor) -> Tensor:
        x = self.project(code).unflatten(1, (*self.sides[0], -1)).permute(0, 3, 1, 2)
        for norm, conv, sides in zip(self.norms, self.convs, self.sides[1:], strict=True):
            x = crop(conv(F.relu_(norm(x))), sides)
        return x.float().tanh()


class Logits(NamedTuple):
    """What a discriminator makes of a batch."""

    realness: Tensor  # [B]; high for real
    features: Tensor  # [B, features]
    matches: Tensor | None  # [B, B]: how well each image fits each row's condition

    def loss_against(self, fake: "Logits") -> Tensor:
        """Binary cross-entropy, with these images as the real ones."""
        return (F.softplus(-self.realness) + F.softplus(fake.realness)).mean()

    def matching_loss(self) -> Tensor:
        """Cross-entropy for finding each image's own condition among the batch's."""
        assert self.matches is not None
        own = torch.arange(len(self.matches), device=self.matches.device)
        return F.cross_entropy(self.matches, own)


class Discriminator(nn.Module):
    """Scores images [B, C, H, W] under conditions [B, condition].

    The condition is either joined to the last features, as in the paper, or multiplied with them
    (Miyato and Koyama's projection). With a `group` above 1, it also sees how much the features
    vary among that many images, which gives a collapsing generator away.
    """

    def __init__(
        self,
        condition: int,
        sides: Sides,
        channels: int,
        width: int,
        *,
        lean: bool = True,
        hidden: int = 0,
        head: Literal["join", "project"] = "project",
        batch_norm: bool = False,
        group: int = 1,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for level in range(halvings(sides, LARGEST_MAP)):
            outputs, normed = width * min(2**level, WIDEST), batch_norm and level > 0
            even = sides[0] % 2 == sides[1] % 2 == 0
            if lean and level == 0 and even:
                layers += [nn.PixelUnshuffle(2), Conv(4 * channels, outputs)]
            else:
                kernel = 3 if lean or not even else 4
                layers.append(Conv(channels, outputs, kernel, 2, 1, bias=not normed))
            layers += [nn.BatchNorm2d(outputs)] * normed + [nn.LeakyReLU(SLOPE, inplace=True)]
            sides, channels = shrunk(sides, 2), outputs
        self.body, self.group = nn.Sequential(*layers), group
        features = math.prod(sides) * channels
        self.dense = (
            nn.Sequential(Linear(features, hidden), nn.LeakyReLU(SLOPE))
            if hidden
            else nn.Identity()
        )
        features = hidden or features
        self.embed = Linear(features, condition) if head == "project" else None
        self.variety = Linear(features, 1, gain=0.0, bias=False) if group > 1 else None
        # Without `hidden`, this is the same as a convolution over the whole last map.
        self.judge = Linear(features + (0 if self.embed else condition), 1)

    def forward(self, image: Tensor, condition: Tensor) -> Logits:
        features = self.dense(self.body(image).permute(0, 2, 3, 1).flatten(1))
        matches = None
        if self.embed:
            matches = (self.embed(features) @ condition.T).float() / condition.shape[1] ** 0.5
            logits = self.judge(features)[:, 0] + matches.diagonal()
        else:
            logits = self.judge(torch.cat([features, condition], 1))[:, 0].float()
        if self.variety:
            groups = torch.stack([features.float().roll(shift, 0) for shift in range(self.group)])
            spread = (groups - groups.mean(0)).square().mean(0).add(1e-4).sqrt()
            logits = logits + self.variety(spread)[:, 0]
        return Logits(logits, features, matches)
