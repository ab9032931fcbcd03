"""A frozen ImageNet ResNet-18, whose features let a loss see edges, textures and parts.

It helps to train, and is in no checkpoint or model file. No score uses it.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from t2i_dist.models.layers import Sides
from t2i_dist.runtime import weights

WIDTHS = (64, 128, 256, 512)  # of its stages, at 1/4, 1/8, 1/16 and 1/32 of its input's side
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

type Perceive = Callable[[Tensor, Sides, int], list[Tensor]]


class Perception(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        from torchvision.models import resnet18  # slow to import, and sampling never needs it

        super().__init__()
        with torch.device("meta"):
            network = resnet18()
        network.load_state_dict(safetensors.torch.load_file(weights.RESNET.path()), assign=True)
        fold = nn.utils.fuse_conv_bn_eval
        network.eval()
        self.stem = nn.Sequential(fold(network.conv1, network.bn1), network.maxpool, network.relu)
        self.stages = nn.ModuleList(
            [network.layer1, network.layer2, network.layer3, network.layer4]
        )
        block: Any
        for block in (block for stage in self.stages for block in stage.children()):
            block.conv1, block.conv2 = fold(block.conv1, block.bn1), fold(block.conv2, block.bn2)
            block.bn1 = block.bn2 = nn.Identity()
            block.downsample = block.downsample and fold(*block.downsample)
        self.register_buffer("mean", 2 * torch.tensor(IMAGENET_MEAN).view(3, 1, 1) - 1)
        self.register_buffer("std", 2 * torch.tensor(IMAGENET_STD).view(3, 1, 1))

    def forward(self, images: Tensor, sides: Sides, stages: int) -> list[Tensor]:
        """The first stages' maps, of images in [-1, 1] that are first resized to `sides`."""
        x = ((images - self.mean) / self.std).to(memory_format=torch.channels_last)
        if x.shape[2:] != sides:
            x = F.interpolate(x, sides, mode="bilinear")
        maps = [self.stem(x)]
        for stage in list(self.stages)[:stages]:
            maps.append(stage(maps[-1]))
        return maps[1:]


@cache
def load(device: torch.device) -> Perceive:
    """As a plain function, which no state dict holds, and no copy of a method repeats."""
    network = Perception().requires_grad_(False).eval()
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    narrow = copy.deepcopy(network)  # or autocast would convert every weight in every call
    for part in (narrow.stem, narrow.stages):
        part.bfloat16()
    return lambda *inputs: (narrow if torch.is_autocast_enabled(device.type) else network)(*inputs)


def distance(first: list[Tensor], second: list[Tensor]) -> Tensor:
    """[B]: one minus the cosine between two images' features, over all places and stages."""
    cosines = [
        F.cosine_similarity(a.float(), b.float()).mean((1, 2))
        for a, b in zip(first, second, strict=True)
    ]
    return 1 - torch.stack(cosines).mean(0)
