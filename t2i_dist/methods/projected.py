"""A discriminator on frozen features, after Projected GAN (Sauer et al., 2021), with hinge losses.

ImageNet's features already tell textures and parts apart, so the generator gets a useful gradient
from the first steps, where a discriminator from scratch needs many epochs.
"""

from typing import Annotated, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from t2i_dist.config import Section, Weight, Width
from t2i_dist.data.batch import Batch
from t2i_dist.methods.base import Losses, Shape
from t2i_dist.models import perception
from t2i_dist.models.layers import shrunk
from t2i_dist.models.perception import Perceive
from t2i_dist.models.projected import Head
from t2i_dist.models.text_reader import PooledReader

NEIGHBOURS = 2
CALIBRATION_IMAGES = 128


class AdversarySettings(Section):
    """What both kinds of discriminator take."""

    discriminator_width: Width = 16  # channels of the discriminator's first layer
    # Cross-entropy for finding a real image's own caption among the batch's, by the projection.
    matching_weight: Weight = 0.1


class ProjectedSettings(AdversarySettings):
    perceived_side: Annotated[int, Field(ge=16, le=512)] = 64  # at which the ResNet sees an image
    # How many of its stages are judged. The fourth knows whole objects.
    perceived_stages: Annotated[int, Field(ge=1, le=4)] = 3
    # The generator's images must lie as far from each other as real ones, or its modes collapse.
    spacing_weight: Weight = 20.0
    caption_weight: Weight = 0.03  # the generator's side of `matching_weight`
    perceptual_weight: Weight = 0.0  # between the features of a fake, and of its own real image


def cheap_side(shape: Shape) -> int:
    """A `perceived_side` that is enough where each fake is also compared with its real image."""
    return min(128, max(48, round(shape.pixels**0.5)))


def _spacing(maps: Tensor) -> Tensor:
    """The mean distance from an image to its nearest others in the batch, as a root mean square."""
    with torch.autocast(maps.device.type, enabled=False):
        rows = F.avg_pool2d(maps, shrunk(maps.shape[2:], 4), ceil_mode=True)  # type: ignore[arg-type]
        rows = rows.float().flatten(1)
        rows = rows - rows.mean(0)
        gram = rows @ rows.T / rows.shape[1]
        lengths = (rows * rows).mean(1)
        squares = (lengths + lengths[:, None] - 2 * gram).clamp(min=1e-6)
        nearest = squares.topk(min(1 + NEIGHBOURS, len(rows)), largest=False).values  # and itself
        return nearest.sqrt().sum(1).mean() / NEIGHBOURS


def _matching(matches: Tensor) -> Tensor:
    return F.cross_entropy(matches, torch.arange(len(matches), device=matches.device))


class ProjectedAdversary(nn.Module):
    """Heads on the pixels and on the ResNet's stages, with both sides' losses.

    Only the spacing, matching and caption terms make an image's loss depend on its batch.
    """

    perceive: Perceive  # set before training

    def __init__(self, settings: ProjectedSettings, text_width: int, shape: Shape) -> None:
        super().__init__()
        self.settings, self.sides = settings, (settings.perceived_side,) * 2
        self.reader = PooledReader(text_width, shape.text) if shape.captioned else None
        maps = [(shape.channels, shape.sides)]
        for stage, channels in enumerate(perception.WIDTHS[: settings.perceived_stages]):
            maps.append((channels, shrunk(self.sides, 4 * 2**stage)))
        width = settings.discriminator_width
        heads = (Head(*own, width, text_width, deep=n == 4) for n, own in enumerate(maps))
        self.heads = cast(list[Head], nn.ModuleList(heads))

    def _spaces(self, images: Tensor) -> list[tuple[Head, Tensor]]:
        maps = self.perceive(images, self.sides, self.settings.perceived_stages)
        return list(zip(self.heads, [images, *maps], strict=True))

    def calibrate(self, images: Tensor) -> None:
        for head, maps in self._spaces(images[:CALIBRATION_IMAGES]):
            head.calibrate(maps)

    def forward(
        self, features: list[Tensor], summary: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """All heads' patch logits [B, N], and how well each image fits each caption [B, B]."""
        if self.reader is not None:
            summary = summary + self.reader(batch.text).summary
        condition = F.normalize(summary.float())
        logits, matches = [], []
        for head, maps in zip(self.heads, features, strict=True):
            patches, embedding = head(maps)
            logits.append(patches + (embedding * condition).sum(1, keepdim=True))
            matches.append(embedding)
        return torch.cat(logits, 1), (torch.stack(matches).sum(0) @ condition.T).float()

    def generator_loss(self, fakes: Tensor, summary: Tensor | None, batch: Batch) -> Losses:
        real, fake = (
            [head.standardise(maps) for head, maps in self._spaces(images)]
            for images in (batch.images, fakes)
        )
        batch.kept.update(real=real, fake=[maps.detach() for maps in fake], summary=summary)
        logits, matches = self(fake, summary, batch)
        losses = {"generator": -logits.mean()}
        if weight := self.settings.spacing_weight:
            pairs = zip(map(_spacing, fake), map(_spacing, real), strict=True)
            ratios = torch.stack([made / wanted.clamp(min=0.01) for made, wanted in pairs])
            # Squared up to a ratio of 2. A young generator's can be far higher, in sparse features.
            losses["spacing"] = 2 * weight * F.huber_loss(ratios, torch.ones_like(ratios))
        if weight := self.settings.caption_weight:
            losses["caption"] = weight * _matching(matches)
        if weight := self.settings.perceptual_weight:
            losses["perceptual"] = weight * perception.distance(fake[1:], real[1:]).mean()
        return losses

    def loss(self, batch: Batch) -> Losses:
        """On what `generator_loss` has kept."""
        real, matches = self(batch.kept["real"], batch.kept["summary"], batch)
        fake, _ = self(batch.kept["fake"], batch.kept["summary"], batch)
        losses = {"discriminator": (F.relu(1 - real) + F.relu(1 + fake)).mean()}
        if weight := self.settings.matching_weight:
            losses["matching"] = weight * _matching(matches)
        return losses
