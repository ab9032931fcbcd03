"""Other forms of two operations whose stock kernels are slow on a CPU, in channels-last fp32.

The convolution's kernel works along a row of the map, and GroupNorm's along a group's channels.
The paper's U-Net has rows of 2 to 5 pixels, and groups of 2 to 8 channels.
"""

from typing import Any

import torch
from torch import Tensor, nn

from t2i_dist.models.layers import Conv, to_map, to_tokens

LONGEST_SLOW_ROW = 5


def apply_to(x: Tensor) -> bool:
    return x.is_cpu and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()


def _patches(side: int, kernel: int, stride: int) -> Tensor:
    """For each patch in turn, its pixels' places in the flattened map."""
    places = torch.arange(side**2).view(side, side)
    return places.unfold(0, kernel, stride).unfold(1, kernel, stride).flatten()


def convolve(conv: Conv, x: Tensor, side: int | None) -> Tensor:
    """`conv(x, side)`, with no padding or bias. Short rows make it one product of matrices."""
    matrix, kernel, tokens = conv.weight.flatten(1), conv.weight.shape[1], to_tokens(x)
    row = x.shape[-1] if conv.transposed else (x.shape[-1] - kernel) // conv.stride + 1
    if row > LONGEST_SLOW_ROW:
        return conv(x, side)
    places = _patches(side or x.shape[-1], kernel, conv.stride)
    if side is None:
        return to_map(tokens.index_select(1, places).view(len(x), row**2, -1) @ matrix.T, row)
    patches = (tokens @ matrix).view(len(x), len(places), -1)
    blank = patches.new_zeros(len(x), side**2, patches.shape[-1])
    return to_map(blank.index_add_(1, places, patches), side)


class _Moments(torch.autograd.Function):
    """The means of x and x² over dimension 1. Backward is one pass, where autograd makes five."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(x)
        return x.mean(1, keepdim=True), (x * x).mean(1, keepdim=True)

    @staticmethod
    def backward(context: Any, first: Tensor, second: Tensor) -> Tensor:
        [x] = context.saved_tensors
        return torch.addcmul(first / x.shape[1], x, second * (2 / x.shape[1]))


def normalise(norm: nn.GroupNorm, x: Tensor, offset: Tensor) -> Tensor:
    """`norm` of a map plus an offset [B, C], as one scale and shift for each channel."""
    tokens = to_tokens(x)
    mean, square, offset, weight, bias = (
        channels.unflatten(-1, (norm.num_groups, -1))
        for channels in (*_Moments.apply(tokens), offset[:, None], norm.weight, norm.bias)
    )
    shift = offset - (mean + offset).mean(-1, keepdim=True)
    variance = (square + shift * (2 * mean + shift)).mean(-1, keepdim=True).clamp(min=0)
    scale = weight * (variance + norm.eps).rsqrt()
    return to_map((tokens * scale.flatten(2)).add_((bias + scale * shift).flatten(2)), x.shape[-1])
