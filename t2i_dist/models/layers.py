"""The building blocks that all networks share."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Skip = Literal["add", "concat"]
type Sides = tuple[int, int]  # height and width
type Memo = dict[nn.Module, Sequence[Tensor]]
"""What layers have worked out from one context, for a sampler's later steps."""

NARROWEST_HIDDEN = 8  # channels; a convolution with fewer on one side touches the image itself


class Conv(nn.Module):
    """A convolution, plain or transposed, that always runs channels-last.

    DeepSpeed flattens parameters and cannot hold channels-last ones. So the weight is stored as a
    contiguous [O, H, W, I], and its permuted view is the channels-last [O, I, H, W].
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        stride: int = 1,
        padding: int | None = None,
        *,
        transposed: bool = False,
        bias: bool = True,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.stride, self.transposed = stride, transposed
        self.padding = (kernel - stride + 1) // 2 if padding is None else padding
        first, last = (inputs, outputs) if transposed else (outputs, inputs)
        fan_in = inputs * kernel**2 / (stride**2 if transposed else 1)
        self.weight = nn.Parameter(torch.randn(first, kernel, kernel, last) * gain / fan_in**0.5)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.muon_weights = ("weight",) if min(inputs, outputs) >= NARROWEST_HIDDEN else ()

    def forward(self, x: Tensor, sides: Sequence[int] | None = None) -> Tensor:
        """`sides` pick a transposed convolution's output size, which its stride leaves open."""
        x, weight = x.to(memory_format=torch.channels_last), self.weight.permute(0, 3, 1, 2)
        if not self.transposed:
            return F.conv2d(x, weight, self.bias, self.stride, self.padding)
        edge = weight.shape[-1] - 2 * self.padding
        least = [(side - 1) * self.stride + edge for side in x.shape[2:]]
        extra = [wanted - side for wanted, side in zip(sides or least, least, strict=True)]
        return F.conv_transpose2d(x, weight, self.bias, self.stride, self.padding, extra)


class Linear(nn.Linear):
    """Starts out keeping its input's variance, times `gain` squared."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0, bias: bool = True) -> None:
        self.gain = gain
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.gain / self.in_features**0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class FourierFeatures(nn.Module):
    """Times [B] to sines and cosines [B, width] of fixed random frequencies, in fp32."""

    frequencies: Tensor

    def __init__(self, width: int, scale: float) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.randn(width // 2) * scale * 2 * math.pi)

    def forward(self, time: Tensor) -> Tensor:
        angles = time.float()[:, None] * self.frequencies
        return torch.cat([angles.sin(), angles.cos()], dim=1)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """From [B, heads, N or L, width] to [B, N, heads * width]. The `mask` is [B, L].

    On a CPU, the fused kernel's backward pass in bf16 is several times slower than plain products.
    """
    allowed = None if mask is None else mask[:, None, None]
    if query.is_cpu and value.requires_grad and torch.is_autocast_enabled("cpu"):
        scores = query @ (key * key.shape[-1] ** -0.5).mT
        if allowed is not None:
            scores += torch.where(allowed, 0, -torch.inf).to(scores.dtype)
        attended = scores.softmax(-1) @ value
    else:
        attended = F.scaled_dot_product_attention(query, key, value, allowed)
    return attended.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """Queries [B, N, width] attend to a context [B, L, context] wherever its mask [B, L] is set."""

    zero3_leaf = True  # it multiplies its layers' weights itself

    def __init__(self, width: int, context: int, heads: int = 1, gain: float = 1.0) -> None:
        super().__init__()
        self.heads, self.folds = heads, heads == 1
        self.query = Linear(width, width, bias=False)
        self.key_value = Linear(context, 2 * width, bias=False)
        self.out = Linear(width, width, gain)

    def forward(
        self, x: Tensor, context: Tensor, mask: Tensor | None = None, memo: Memo | None = None
    ) -> Tensor:
        if memo is not None and self not in memo:
            memo[self] = self._keys_and_values(context)
        read = self._keys_and_values(context) if memo is None else memo[self]
        if not self.folds:
            return self.out(self._attend([self.query(x), *read], mask))
        attended = self._attend([x, *read], mask)
        return attended + self.out.bias.to(attended.dtype)

    def _keys_and_values(self, context: Tensor) -> Sequence[Tensor]:
        if not self.folds:
            return self.key_value(context).chunk(2, dim=-1)
        # With one head, the query's and the output's projections can act on the context's two.
        # Where the context has many rows, multiplying those weights first halves the work.
        many = context.shape[0] * context.shape[1] > context.shape[2]
        to_key, to_value = self.key_value.weight.T.chunk(2, dim=1)
        return [
            context @ (first @ second) if many else context @ first @ second
            for first, second in [(to_key, self.query.weight), (to_value, self.out.weight.T)]
        ]

    def _attend(self, parts: list[Tensor], mask: Tensor | None) -> Tensor:
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return attend(query, key, value, mask)


def shrunk(sides: Sides, factor: int) -> Sides:
    """Rounded up."""
    return -(-sides[0] // factor), -(-sides[1] // factor)


def pad_to_multiple(x: Tensor, factor: int) -> Tensor:
    """With zeros, below and to the right."""
    down, across = -x.shape[2] % factor, -x.shape[3] % factor
    return F.pad(x, (0, across, 0, down)) if down or across else x


def crop(x: Tensor, sides: Sequence[int]) -> Tensor:
    """A slice that changes nothing would still cost a copy in the backward pass."""
    return x if x.shape[2:] == tuple(sides) else x[..., : sides[0], : sides[1]]


def halvings(sides: Sides, largest: int) -> int:
    """How many bring the longer side down to `largest` or under. At least one."""
    return max(1, (-(-max(sides) // largest) - 1).bit_length())


def to_tokens(x: Tensor) -> Tensor:
    """[B, C, H, W] to [B, H * W, C]: only a view, in channels-last memory."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def to_map(tokens: Tensor, height: int) -> Tensor:
    return tokens.unflatten(1, (height, -1)).permute(0, 3, 1, 2)


def join(x: Tensor, skipped: Tensor, skip: Skip) -> Tensor:
    return x + skipped if skip == "add" else torch.cat([x, skipped], dim=1)
