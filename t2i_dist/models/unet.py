"""A U-Net shaped for little arithmetic: thin convolutions around a wide, dense core.

What an image shows is decided in the core, where a weight costs one multiplication. No work is
done at full resolution.
"""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from t2i_dist.config import Depth, Section, Width
from t2i_dist.models.layers import (
    Attention,
    Conv,
    FourierFeatures,
    Linear,
    Skip,
    join,
    to_map,
    to_tokens,
)
from t2i_dist.models.text_reader import Reading

LARGEST_CORE_SIDE = 8
TIME_FEATURES = 32
BRANCH_GAIN = 0.3
HEAD_WIDTH = 64


class UNetSettings(Section):
    patch: Annotated[int, Field(ge=1, le=8)] = 2  # the stem's stride
    width: Width = 16  # of the first level; it doubles at each next one
    widest: Width = 128
    blocks: Annotated[int, Field(ge=1, le=16)] = 1  # a level, going up; one fewer going down
    attention: Annotated[int, Field(ge=1, le=8)] = 1  # how many of the lowest levels read the text
    skip: Skip = "add"
    core_width: Width = 256
    core_blocks: Depth = 1
    text_width: Width = 64
    embedding_width: Width = 96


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

    def __init__(self, width: int, embedding: int, dense: bool = False) -> None:
        super().__init__()
        layer = Linear if dense else Conv
        self.dense = dense
        self.first = layer(width, width, bias=False)
        self.modulate = Modulate(width, embedding)
        self.second = layer(width, width, gain=BRANCH_GAIN)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        inner = self.first(F.layer_norm(x, x.shape[1:]) if self.dense else F.silu(x))
        return x + self.second(F.silu(self.modulate(inner, embedding)))


class CrossAttention(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        heads = width // HEAD_WIDTH if width % HEAD_WIDTH == 0 else 1
        self.attend = Attention(width, context, heads, gain=BRANCH_GAIN)

    def forward(self, x: Tensor, reading: Reading) -> Tensor:
        tokens = to_tokens(x)
        queries = F.layer_norm(tokens, tokens.shape[-1:]).to(x.dtype)
        return to_map(tokens + self.attend(queries, reading.context, reading.mask), x.shape[-1])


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
        return to_map(tokens + self.leave(inner).view_as(tokens), x.shape[-1])


class Level(nn.Module):
    """One resolution, with all the lower ones inside it."""

    def __init__(self, side: int, width: int, settings: UNetSettings) -> None:
        super().__init__()
        self.skip = settings.skip

        def blocks(count: int) -> nn.ModuleList:
            return nn.ModuleList(Block(width, settings.embedding_width) for _ in range(count))

        self.lowest = side <= LARGEST_CORE_SIDE
        # What counts as signal depends on the noise level and the caption, from the first layer on.
        self.modulate = Modulate(width, settings.embedding_width, BRANCH_GAIN)
        self.before = blocks(settings.blocks - 1)  # a block does more good after the core
        if self.lowest:
            self.height = 0
            self.core = Core(side**2 * width, settings)
        else:
            lower = max(width, min(2 * width, settings.widest))
            self.down = Conv(width, lower, 3, 2)
            self.inner = Level(-(-side // 2), lower, settings)
            self.up = Conv(lower, width, 2, 2, 0, transposed=True)
            self.height = self.inner.height + 1
            self.merge = Conv(2 * width, width, 1) if self.skip == "concat" else nn.Identity()
        reads = self.height < settings.attention
        self.attend = CrossAttention(width, settings.text_width) if reads else None
        self.after = blocks(settings.blocks + self.lowest)

    def forward(self, x: Tensor, embedding: Tensor, reading: Reading) -> Tensor:
        x = self.modulate(x, embedding)
        for block in self.before:
            x = block(x, embedding)
        if self.lowest:
            x = self.core(x, embedding)
        else:
            side = x.shape[-1]
            lower = self.up(self.inner(self.down(F.silu(x)), embedding, reading))
            x = self.merge(join(lower if side % 2 == 0 else lower[..., :side, :side], x, self.skip))
        if self.attend:
            x = self.attend(x, reading)
        for block in self.after:
            x = block(x, embedding)
        return x


class UNet(nn.Module):
    """Maps a noisy image [B, C, H, W], its time [B] and its caption's reading to a clean one."""

    mean: Tensor

    def __init__(self, size: int, channels: int, settings: UNetSettings) -> None:
        super().__init__()
        patch, width, embedding = settings.patch, settings.width, settings.embedding_width
        self.patch, self.padding, side = patch, -size % patch, -(-size // patch)
        self.register_buffer("mean", torch.zeros(channels, 1, 1))  # of the data; the first guess
        self.time = FourierFeatures(TIME_FEATURES, 1.0)
        self.embed = nn.Sequential(
            Linear(TIME_FEATURES + settings.text_width, embedding, gain=1.5),
            nn.SiLU(),
            Linear(embedding, embedding, gain=1.5),
            nn.SiLU(),
        )
        self.stem = Conv(channels, width, patch + 2, patch, 1)
        self.position = nn.Parameter(torch.zeros(side, side, width))
        self.levels = Level(side, width, settings)
        self.modulate = Modulate(width, embedding, BRANCH_GAIN)
        self.head = Conv(width, channels * patch**2, gain=0.0)

    def forward(self, noisy: Tensor, time: Tensor, reading: Reading) -> Tensor:
        embedding = self.embed(torch.cat([self.time(time), reading.summary], 1))
        size = noisy.shape[-1]
        x = self.stem(F.pad(noisy, (0, self.padding) * 2) if self.padding else noisy)
        x = self.levels(x + self.position.permute(2, 0, 1).to(x.dtype), embedding, reading)
        return (
            F.pixel_shuffle(self.head(F.silu(self.modulate(x, embedding))), self.patch)[
                ..., :size, :size
            ]
            + self.mean
        )
