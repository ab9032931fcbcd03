"""Two layers that go round torch's kernels where those are slow: on a CPU, in channels-last memory.

The convolution works along a row of the map, and GroupNorm along a group's channels.
The paper's U-Net has rows of 2 to 5 pixels, and groups of 2 to 8 channels.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from t2i_dist.models.layers import Conv, to_map, to_tokens

LONGEST_SLOW_ROW = 5


def apply_to(x: Tensor) -> bool:
    return x.is_cpu


@cache
@torch.inference_mode(False)  # or training could not keep them for its backward pass
def _patch_places(height: int, width: int, stride: int) -> Tensor:
    grid = torch.arange(height * width).view(height, width)
    return grid.unfold(0, 3, stride).unfold(1, 3, stride).flatten()


class BareConv(Conv):
    """3×3, with no padding or bias. On short rows it is one product of matrices."""

    def __init__(
        self, inputs: int, outputs: int, stride: int, transposed: bool, gain: float
    ) -> None:
        super().__init__(
            inputs, outputs, 3, stride, 0, transposed=transposed, bias=False, gain=gain
        )

    def forward(self, x: Tensor, sides: Sequence[int] | None = None) -> Tensor:
        """A transposed one needs its output's `sides`."""
        height, width = sides or x.shape[2:]
        rows, columns = ((side - 3) // self.stride + 1 for side in (height, width))
        if columns > LONGEST_SLOW_ROW or not apply_to(x):
            return super().forward(x, sides)
        matrix, tokens = self.weight.flatten(1), to_tokens(x)
        places = _patch_places(height, width, self.stride)
        if not self.transposed:
            patches = tokens.index_select(1, places).view(len(x), rows * columns, -1)
            return to_map(patches @ matrix.T, rows)
        patches = (tokens @ matrix).view(len(x), len(places), -1)
        blank = patches.new_zeros(len(x), height * width, patches.shape[-1])
        return to_map(blank.index_add_(1, places, patches), height)


class _Moments(torch.autograd.Function):
    """The means of x and x² over dimension 1, with a backward of a single pass."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(x)
        return x.mean(1, keepdim=True), (x * x).mean(1, keepdim=True)

    @staticmethod
    def backward(context: Any, first: Tensor, second: Tensor) -> Tensor:
        [x] = context.saved_tensors
        return torch.addcmul(first / x.shape[1], x, second * (2 / x.shape[1]))


class OffsetNorm(nn.GroupNorm):
    """GroupNorm of a map plus an offset [B, C], which comes to a scale and a shift a channel."""

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:  # type: ignore[override]
        if not apply_to(x):
            return super().forward(x + offset[:, :, None, None])
        tokens = to_tokens(x).to(self.weight.dtype)  # bf16 could not hold a variance by difference
        mean, square = _Moments.apply(tokens)
        # A product averages each group. With a reshape, the compiled loops are not vectorised.
        size = self.num_channels // self.num_groups
        group = torch.arange(self.num_channels) // size
        average = (group[:, None] == group).to(tokens.dtype) / size
        with torch.autocast("cpu", enabled=False):
            shift = offset[:, None] - (mean + offset[:, None]) @ average
            variance = (square + shift * (2 * mean + shift)) @ average
        scale = self.weight * (variance.clamp(min=0) + self.eps).rsqrt()
        normed = (tokens * scale).add_(self.bias + scale * shift)
        return to_map(normed.to(x.dtype), x.shape[2])
