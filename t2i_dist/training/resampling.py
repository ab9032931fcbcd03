"""A backbone's weights that depend on the image's size or channels, fitted to another image.

Each such axis is resampled by area, so the new network does to a picture about what the old one
did to the same picture at its own size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from t2i_dist.models.backbone import Backbone
from t2i_dist.models.layers import shrunk
from t2i_dist.models.transformer import Transformer
from t2i_dist.models.unet import UNet

IMAGE_LAYERS = ("stem.", "head.")  # whose weights mean nothing for other latents


class Cells(NamedTuple):
    """An axis that cuts an image, a patch or the colours into equal `parts`."""

    parts: int
    margin: int = 0  # further cells on each side, where a kernel overlaps the next patch

    @property
    def length(self) -> int:
        return self.parts + 2 * self.margin

    def edges(self) -> Tensor:
        return (torch.arange(self.length + 1, dtype=torch.float64) - self.margin) / self.parts


class Layout(NamedTuple):
    axes: tuple[Cells | int, ...]  # that a tensor unfolds to; -1 stands for the rest
    reads: bool  # it sums over its cells; or else it writes a value for each


def _unet(network: UNet) -> dict[str, Layout]:
    colours, patch, kernel = Cells(len(network.mean)), Cells(network.patch), Cells(network.patch, 1)
    height, width, _ = network.position.shape
    lowest = tuple(map(Cells, shrunk((height, width), 2**network.levels.height)))
    core = "levels." + "inner." * network.levels.height + "core"
    found = {
        "stem.weight": Layout((-1, kernel, kernel, 1 + bool(network.spectrum), colours), True),
        "position": Layout((Cells(height), Cells(width), -1), False),
        **{f"head.{k}": Layout((colours, patch, patch, -1), False) for k in ("weight", "bias")},
    }
    if (bias := network.state_dict().get(f"{core}.enter.bias")) is not None:
        found[f"{core}.enter.weight"] = Layout((len(bias), *lowest, -1), True)
        found |= {f"{core}.leave.{k}": Layout((*lowest, -1), False) for k in ("weight", "bias")}
    return found


def _transformer(network: Transformer) -> dict[str, Layout]:
    patch = Cells(network.settings.patch)
    values = Cells(len(network.mean)), patch, patch
    return {
        "stem.weight": Layout((-1, *values), True),
        **{f"head.{kind}": Layout((*values, -1), False) for kind in ("weight", "bias")},
    }


def layouts(network: Backbone) -> dict[str, Layout]:
    """By the weights' names. Any other backbone keeps the weights that fit as they are."""
    if isinstance(network, UNet):
        return _unet(network)
    return _transformer(network) if isinstance(network, Transformer) else {}


def _shares(old: Cells, new: Cells) -> Tensor:
    """[new, old]: the share of each old cell that lies in each new one. Each column sums to 1."""
    before, after = old.edges(), new.edges()
    after[0], after[-1] = -torch.inf, torch.inf
    overlaps = after[1:, None].minimum(before[1:]) - after[:-1, None].maximum(before[:-1])
    return overlaps.clamp(min=0) * old.parts


def resample(weight: Tensor, old: Layout, new: Layout) -> Tensor:
    """The result is flat."""
    values = weight.double().view([a.length if isinstance(a, Cells) else a for a in old.axes])
    for number, (before, after) in enumerate(zip(old.axes, new.axes, strict=True)):
        if isinstance(before, Cells) and isinstance(after, Cells) and before != after:
            matrix = _shares(before, after) * (1 if old.reads else after.parts / before.parts)
            values = (values.movedim(number, -1) @ matrix.T).movedim(-1, number)
    return values.flatten().to(weight.dtype)
