"""A generator for real pictures, and small discriminator heads on frozen features."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from t2i_dist.models.layers import Conv, Linear, Sides, crop, halvings, shrunk
from t2i_dist.models.unet import Modulate

SMALLEST_MAP = 4
SLOPE = 0.2
POWER_STEPS = 4


class _Layer(nn.Module):
    """BatchNorm, a scale and a shift from the code, ReLU, and a convolution."""

    def __init__(self, conv: Conv, inputs: int, code: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(inputs, affine=False)
        self.modulate, self.conv = Modulate(inputs, code, 0.3), conv

    def forward(self, x: Tensor, code: Tensor) -> Tensor:
        return self.conv(F.relu_(self.modulate(self.norm(x), code)))


class ModulatedGenerator(nn.Module):
    """A DCGAN generator whose code [B, inputs] also steers every layer."""

    def __init__(self, inputs: int, sides: Sides, channels: int, width: int) -> None:
        super().__init__()
        levels = halvings(sides, SMALLEST_MAP)
        self.sides = [shrunk(sides, 2**level) for level in range(levels, -1, -1)]
        widths = [width * min(2**level, 4) for level in reversed(range(levels))]
        self.project = Linear(inputs, math.prod(self.sides[0]) * widths[0], bias=False)
        self.up = nn.ModuleList(
            _Layer(Conv(a, b, 4, 2, transposed=True, bias=False), a, inputs)
            for a, b in pairwise(widths)
        )
        self.refine = nn.ModuleList(
            _Layer(Conv(w, w, bias=False, gain=0.5), w, inputs) for w in widths[1:]
        )
        self.head = _Layer(Conv(width, 4 * channels, gain=0.5), width, inputs)

    def forward(self, code: Tensor) -> Tensor:
        x = self.project(code).unflatten(1, (*self.sides[0], -1)).permute(0, 3, 1, 2)
        for up, refine, sides in zip(self.up, self.refine, self.sides[1:-1], strict=True):
            x = crop(up(x, code), sides)
            x = x + refine(x, code)
        return crop(F.pixel_shuffle(self.head(x, code), 2), self.sides[-1]).float().tanh()


class SpectralConv(Conv):
    """Divided by its largest singular value, as a few steps of power iteration find it.

    They start from a fixed direction, so a call changes nothing, and all ranks agree.
    """

    direction: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__(inputs, outputs, kernel, stride)
        self.register_buffer("direction", F.normalize(torch.randn(outputs), dim=0))

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        with torch.autocast(x.device.type, enabled=False):
            matrix = self.weight.flatten(1)
            with torch.no_grad():
                gram, left = matrix @ matrix.T, self.direction
                for _ in range(POWER_STEPS):
                    left = F.normalize(gram @ left, dim=0)
            weight = (self.weight / (left @ matrix).norm()).permute(0, 3, 1, 2)
        return F.conv2d(x, weight, self.bias, self.stride, self.padding)


class Head(nn.Module):
    """Scores each patch of one feature map, and how well the map fits each condition.

    A `deep` map has many channels, each of which sees most of the image, and a quarter of the
    patches. Its head is wider and looks at one patch at a time, and each score counts four times.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, channels: int, sides: Sides, width: int, condition: int, deep: bool) -> None:
        super().__init__()
        width, self.votes = width * (1 + deep), 4 if deep else 1
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("scale", torch.ones(channels, 1, 1))
        layers: list[nn.Module] = []
        while max(sides) > SMALLEST_MAP or not layers:
            stride = 2 if max(sides) > SMALLEST_MAP else 1
            sides = shrunk(sides, stride)
            outputs = width * (2 if max(sides) <= SMALLEST_MAP else 1)
            layers += [
                SpectralConv(channels, outputs, 1 if deep and stride == 1 else 3, stride),
                nn.LeakyReLU(SLOPE, inplace=True),
            ]
            channels = outputs
        self.body, self.patches = nn.Sequential(*layers), SpectralConv(channels, 1, 3, 1)
        self.embed = Linear(channels * math.prod(sides), condition, 0.5, bias=False)

    def calibrate(self, maps: Tensor) -> None:
        std, mean = torch.std_mean(maps.double(), (0, 2, 3), keepdim=True)
        self.mean.copy_(mean[0])
        self.scale.copy_(1 / (std[0] + 0.1 * std.mean() + 1e-3))

    def standardise(self, maps: Tensor) -> Tensor:
        return torch.addcmul(
            (-self.mean * self.scale).to(maps.dtype), maps, self.scale.to(maps.dtype)
        )

    def forward(self, standardised: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, patches], and an embedding [B, condition]."""
        hidden = self.body(standardised)
        embedding = self.embed(hidden.permute(0, 2, 3, 1).flatten(1))
        return self.patches(hidden).flatten(1).float().repeat(1, self.votes), embedding.float()
