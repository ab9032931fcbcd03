"""A diffusion transformer, in which the image's tokens attend to the text's and to each other.

It computes what diffusers' `PRXTransformer2DModel` does, so that class can run its weights.
"""

import math
from typing import Annotated, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from t2i_dist.config import Width
from t2i_dist.data.shape import Shape
from t2i_dist.models.backbone import Backbone, BackboneSettings
from t2i_dist.models.layers import Linear, Sides, attend, crop, pad_to_multiple, to_map, to_tokens
from t2i_dist.models.text_reader import Conditioning, LinearReader

TIME_FEATURES, TIME_FACTOR, TIME_PERIOD = 256, 1000.0, 10_000
ROPE_PERIOD = 100  # the usual 10,000 suits text, and would leave half of the angles near 0
EPSILON = 1e-6


class TransformerSettings(BackboneSettings):
    patch: Annotated[int, Field(ge=1, le=32)] = 2  # a token's side, in pixels or latents
    width: Width = 192  # channels of a token
    depth: Annotated[int, Field(ge=1, le=128)] = 4  # the number of blocks
    head_width: Width = 64  # channels of an attention head
    hidden_ratio: Annotated[float, Field(ge=0.25, le=16)] = 2.0  # of the feed-forward layers

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.width % self.head_width or self.text_width > self.width:
            raise ValueError("width must be a multiple of head_width, and at least text_width")
        return self


def _frequencies(count: int, period: float, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) * (-math.log(period) / count)).exp()


def _rotation(sides: Sides, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and signed sines, [tokens, width]. Channel n pairs with n + width / 2."""
    rates = _frequencies(width // 4, ROPE_PERIOD, device)
    places = torch.meshgrid(*(torch.arange(side, device=device) for side in sides), indexing="ij")
    angles = torch.cat([axis.reshape(-1, 1) * rates for axis in places], 1)
    return angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)


def _normalise(x: Tensor, scale: Tensor, shift: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=EPSILON).to(dtype), 1 + scale)


def _unit(heads: Tensor) -> Tensor:
    """RMSNorm without its gain, which the caller folds into its next product."""
    length = torch.linalg.vector_norm(heads, dim=-1, keepdim=True).float()
    return heads * (length.square() / heads.shape[-1] + EPSILON).rsqrt().to(heads.dtype)


class Block(nn.Module):
    """Attention and a gated feed-forward layer, each scaled, shifted and gated by the time."""

    zero3_leaf = True
    muon_weights = tuple(
        f"{name}.weight" for name in ("query", "key", "value", "out", "gate", "up", "down")
    )

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        width, hidden = settings.width, int(settings.width * settings.hidden_ratio)
        self.head_width = settings.head_width
        self.modulate = Linear(width, 6 * width, gain=0.0)
        self.query, self.key, self.value, self.out = (
            Linear(width, width, bias=False) for _ in range(4)
        )
        self.text = Linear(settings.text_width, 2 * width, bias=False)  # keys and values
        self.gains = nn.Parameter(torch.ones(3, self.head_width))  # of queries, keys, text's keys
        self.gate, self.up = (Linear(width, hidden, bias=False) for _ in range(2))
        self.down = Linear(hidden, width, bias=False)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_width)).transpose(1, 2)

    def _rotated(self, x: Tensor, gain: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        half, heads = self.head_width // 2, _unit(self._heads(x))
        own, other = (gain * cosines).to(x.dtype), (gain.roll(half) * sines).to(x.dtype)
        return torch.addcmul(heads * own, heads.roll(half, -1), other)

    def forward(
        self, x: Tensor, time: Tensor, context: Tensor, mask: Tensor, *rotation: Tensor
    ) -> Tensor:
        """`mask` covers the text's tokens, and then the image's."""
        shift, scale, gate, *later = self.modulate(time)[:, None].chunk(6, -1)
        inner = _normalise(x, scale, shift, gate.dtype)
        query = self._rotated(self.query(inner), self.gains[0], *rotation)
        key = self._rotated(self.key(inner), self.gains[1], *rotation)
        text_key, text_value = map(self._heads, self.text(context).chunk(2, -1))
        key = torch.cat([_unit(text_key) * self.gains[2].to(key.dtype), key], 2)
        value = torch.cat([text_value, self._heads(self.value(inner))], 2)
        x = x + gate * self.out(attend(query, key, value, mask))

        shift, scale, gate = later
        inner = _normalise(x, scale, shift, gate.dtype)
        return x + gate * self.down(F.gelu(self.gate(inner), approximate="tanh") * self.up(inner))


class Transformer(Backbone):
    """Its layers predict the velocity, from which the clean image follows."""

    Settings = TransformerSettings
    any_size = True
    recompute: bool

    def __init__(self, settings: TransformerSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.settings, self.recompute = settings, False
        width, values = settings.width, shape.channels * settings.patch**2
        self.stem = Linear(values, width)
        self.time = nn.Sequential(
            Linear(TIME_FEATURES, width), nn.SiLU(), Linear(width, width), nn.SiLU()
        )
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.depth))
        self.modulate = Linear(width, 2 * width, gain=0.0)
        self.head = Linear(width, values, gain=0.0)

    @classmethod
    def reader(cls, settings: BackboneSettings, shape: Shape) -> LinearReader:
        return LinearReader(settings.text_width, shape.text)

    def forward(self, noisy: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        patch = self.settings.patch
        patches = F.pixel_unshuffle(pad_to_multiple(noisy, patch), patch)
        sides = patches.shape[2], patches.shape[3]
        x = self.stem(to_tokens(patches)).float()
        rates = TIME_FACTOR * _frequencies(TIME_FEATURES // 2, TIME_PERIOD, time.device)
        angles = time[:, None] * rates
        embedding = self.time(torch.cat([angles.cos(), angles.sin()], 1))
        mask = F.pad(conditioning.mask, (0, x.shape[1]), value=True)
        rotation = _rotation(sides, self.settings.head_width, x.device)
        shared = embedding, conditioning.context, mask, *rotation
        for block in self.blocks:
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(block, x, *shared, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(x, *shared)
        shift, scale = self.modulate(embedding)[:, None].chunk(2, -1)
        velocity = to_map(self.head(_normalise(x, scale, shift, shift.dtype)), sides[0])
        velocity = crop(F.pixel_shuffle(velocity, patch), noisy.shape[2:])
        return noisy - time.view(-1, 1, 1, 1) * velocity
