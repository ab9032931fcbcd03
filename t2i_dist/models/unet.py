"""A U-Net shaped for little arithmetic: thin convolutions around a wide, dense core.

What an image shows is decided in the core, where a weight costs one multiplication. No work is
done at full resolution.
"""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from t2i_dist.config import Depth, Share, Width
from t2i_dist.data.shape import Shape
from t2i_dist.models.backbone import Backbone, BackboneSettings
from t2i_dist.models.layers import (
    Attention,
    Conv,
    FourierFeatures,
    Linear,
    Sides,
    Skip,
    attend,
    crop,
    join,
    pad_to_multiple,
    shrunk,
    to_map,
    to_tokens,
)
from t2i_dist.models.spectrum import Spectrum
from t2i_dist.models.text_reader import Conditioning

LARGEST_CORE_SIDE = 8
TIME_FEATURES = 32
BRANCH_GAIN = 0.3
HEAD_WIDTH = 64


class UNetSettings(BackboneSettings):
    patch: Annotated[int, Field(ge=1, le=8)] = 2  # the stem's stride
    width: Width = 16  # of the first level; it doubles at each next one
    widest: Width = 128  # the most channels that a level has
    blocks: Annotated[int, Field(ge=1, le=16)] = 1  # a level, going up; one fewer going down
    attention: Annotated[int, Field(ge=0, le=8)] = 1  # how many of the lowest levels read the text
    skip: Skip = "add"  # skip connections: add or concat
    core_width: Annotated[int, Field(ge=0, le=8192, multiple_of=4)] = 256  # 0 for no dense core
    core_blocks: Depth = 1  # residual blocks in the dense core
    embedding_width: Width = 96  # of the time and text embedding
    self_attention: Depth = 0  # layers of it in the lowest level
    norm: bool = False  # each pixel's channels are normalised, in every block and at the head
    spectral: bool = False  # it corrects a linear denoiser, which suits photographs
    balance: Share = 0.5  # how far the loss of a `spectral` one evens out the frequencies


def _normalised(x: Tensor) -> Tensor:
    """Over the channels of each pixel, in the map's own type."""
    tokens = to_tokens(x)
    with torch.autocast(x.device.type, enabled=False):
        return to_map(F.layer_norm(tokens, tokens.shape[-1:]), x.shape[2])


def _heads(width: int) -> int:
    return width // HEAD_WIDTH if width % HEAD_WIDTH == 0 else 1


class Modulate(nn.Module):
    """Scales and shifts each channel, of a map or a vector, by the time and the text."""

    def __init__(self, width: int, embedding: int, gain: float = 1.0) -> None:
        super().__init__()
        self.project = Linear(embedding, 2 * width, gain)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.project(embedding).view(len(x), -1, *[1] * (x.dim() - 2)).chunk(2, 1)
        return torch.addcmul(shift, x, 1 + scale)


class Block(nn.Module):
    """A residual block, whose middle is modulated."""

    def __init__(self, width: int, embedding: int, dense: bool = False, norm: bool = False) -> None:
        super().__init__()
        layer = Linear if dense else Conv
        self.dense, self.norm = dense, norm
        self.first = layer(width, width, bias=False)
        self.modulate = Modulate(width, embedding)
        self.second = layer(width, width, gain=BRANCH_GAIN)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        if self.dense:
            inner = F.layer_norm(x, x.shape[1:])
        else:
            inner = F.silu(_normalised(x) if self.norm else x)
        return x + self.second(F.silu(self.modulate(self.first(inner), embedding)))


class SelfAttention(nn.Module):
    muon_weights = ("project.weight", "out.weight")

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = _heads(width)
        self.project = Linear(width, 3 * width, bias=False)
        self.out = Linear(width, width, BRANCH_GAIN)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.project(to_tokens(_normalised(x))).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        return x + to_map(self.out(attend(query, key, value, None)), x.shape[2])


class CrossAttention(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.attend = Attention(width, context, _heads(width), gain=BRANCH_GAIN)

    def forward(self, x: Tensor, conditioning: Conditioning) -> Tensor:
        tokens = to_tokens(x)
        queries = F.layer_norm(tokens, tokens.shape[-1:]).to(x.dtype)
        read = self.attend(queries, conditioning.context, conditioning.mask, conditioning.memo)
        return to_map(tokens + read, x.shape[2])


class Core(nn.Module):
    """Dense layers that see the whole of the lowest map at once."""

    def __init__(self, features: int, settings: UNetSettings) -> None:
        super().__init__()
        width, embedding = settings.core_width, settings.embedding_width
        self.enter, self.condition = Linear(features, width), Linear(embedding, width, bias=False)
        self.blocks = nn.ModuleList(
            Block(width, embedding, True) for _ in range(settings.core_blocks)
        )
        self.leave = Linear(width, features, gain=0.5)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        tokens = to_tokens(x)
        inner = self.enter(tokens.flatten(1)) + self.condition(embedding)
        for block in self.blocks:
            inner = block(inner, embedding)
        return to_map(tokens + self.leave(inner).view_as(tokens), x.shape[2])


class Level(nn.Module):
    """One resolution, with all the lower ones inside it."""

    def __init__(self, sides: Sides, width: int, settings: UNetSettings) -> None:
        super().__init__()
        self.skip = settings.skip

        def blocks(count: int) -> nn.ModuleList:
            return nn.ModuleList(
                Block(width, settings.embedding_width, norm=settings.norm) for _ in range(count)
            )

        self.lowest = max(sides) <= LARGEST_CORE_SIDE
        # What counts as signal depends on the noise level and the caption, from the first layer on.
        self.modulate = Modulate(width, settings.embedding_width, BRANCH_GAIN)
        self.before = blocks(settings.blocks - 1)  # a block does more good after the core
        if self.lowest:
            self.height = 0
            self.core = Core(sides[0] * sides[1] * width, settings) if settings.core_width else None
        else:
            lower = max(width, min(2 * width, settings.widest))
            self.down = Conv(width, lower, 3, 2)
            self.inner = Level(shrunk(sides, 2), lower, settings)
            self.up = Conv(lower, width, 2, 2, 0, transposed=True)
            self.height = self.inner.height + 1
            self.merge = Conv(2 * width, width, 1) if self.skip == "concat" else nn.Identity()
        reads = self.height < settings.attention
        self.attend = CrossAttention(width, settings.text_width) if reads else None
        self.after = blocks(settings.blocks + self.lowest)
        mixing = min(len(self.after), settings.self_attention * self.lowest)
        self.mix = nn.ModuleList(SelfAttention(width) for _ in range(mixing))

    def forward(self, x: Tensor, embedding: Tensor, conditioning: Conditioning) -> Tensor:
        x = self.modulate(x, embedding)
        for block in self.before:
            x = block(x, embedding)
        if not self.lowest:
            lower = self.up(self.inner(self.down(F.silu(x)), embedding, conditioning))
            x = self.merge(join(crop(lower, x.shape[2:]), x, self.skip))
        elif self.core:
            x = self.core(x, embedding)
        if self.attend:
            x = self.attend(x, conditioning)
        for number, block in enumerate(self.after):
            x = block(self.mix[number](x) if number < len(self.mix) else x, embedding)
        return x


class UNet(Backbone):
    """Its position table and dense core tie it to the one image size that it was built for."""

    Settings = UNetSettings

    def __init__(self, settings: UNetSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        patch, width, embedding = settings.patch, settings.width, settings.embedding_width
        self.patch, channels, sides = patch, shape.channels, shrunk(shape.sides, patch)
        self.time = FourierFeatures(TIME_FEATURES, 1.0)
        self.embed = nn.Sequential(
            Linear(TIME_FEATURES + settings.text_width, embedding, gain=1.5),
            nn.SiLU(),
            Linear(embedding, embedding, gain=1.5),
            nn.SiLU(),
        )
        self.norm, self.spectrum = settings.norm, Spectrum(shape) if settings.spectral else None
        self.balance = settings.balance
        self.stem = Conv(channels * (1 + settings.spectral), width, patch + 2, patch, 1)
        self.position = nn.Parameter(torch.zeros(*sides, width))
        self.levels = Level(sides, width, settings)
        self.modulate = Modulate(width, embedding, BRANCH_GAIN)
        self.head = Conv(width, channels * patch**2, gain=0.0)

    @classmethod
    def weakened(cls, settings: UNetSettings) -> UNetSettings:
        halved = {name: -(-getattr(settings, name) // 2) for name in ("width", "widest")}
        return settings.model_copy(update=halved | {"self_attention": 0})

    def calibrate(self, images: Tensor) -> None:
        super().calibrate(images)
        if self.spectrum:
            self.spectrum.calibrate(images - self.mean)

    def weigh(self, errors: Tensor, time: Tensor) -> Tensor:
        return self.spectrum.balance(errors, time, self.balance) if self.spectrum else errors

    def forward(self, noisy: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        embedding = self.embed(torch.cat([self.time(time), conditioning.summary], 1))

        def layers(image: Tensor) -> Tensor:
            x = self.stem(pad_to_multiple(image, self.patch))
            x = self.levels(x + self.position.permute(2, 0, 1).to(x.dtype), embedding, conditioning)
            x = self.modulate(_normalised(x) if self.norm else x, embedding)
            return crop(F.pixel_shuffle(self.head(F.silu(x)), self.patch), noisy.shape[2:])

        if not self.spectrum:
            return layers(noisy) + self.mean
        centred = noisy - (1 - time).view(-1, 1, 1, 1) * self.mean
        return self.spectrum(centred, time, layers) + self.mean
