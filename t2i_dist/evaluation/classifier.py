"""A small classifier of the real images, which judges generated ones and never helps make them.

Its shape, seed and training are fixed: changing any of them moves every score, so bump its name.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from t2i_dist.models.muon import orthogonalise
from t2i_dist.runtime import hardware

SIDE = 32  # larger images are scaled down to this
FEATURES = 64
BATCH = 128
MOST_IMAGES = 100_000
FEWEST_STEPS = 60
MOMENTUM, MUON_DECAY = 0.8, 0.15


class Design(NamedTuple):
    name: str
    layers: tuple[tuple[int, int, int], ...]  # each convolution's width, kernel and stride
    pooled_side: int
    epochs: int
    muon_lr: float  # for all convolutions but the first


GREY = Design("cnn4-v2", ((24, 5, 2), (32, 3, 1), (64, 3, 2), (64, 3, 2)), 4, 2, 0.02)
COLOUR = Design(
    "cnn6-v1",
    ((48, 3, 2), (48, 3, 1), (96, 3, 2), (96, 3, 1), (160, 3, 2), (160, 3, 1)),
    pooled_side=1,
    epochs=6,
    muon_lr=0.04,
)


def design(channels: int) -> Design:
    """Photographs need far more arithmetic than digits do."""
    return GREY if channels == 1 else COLOUR


def shrink(images: Tensor) -> Tensor:
    """uint8 [B, H, W, C] images, no larger than the classifier sees them."""
    height, width = images.shape[1:3]
    if max(height, width) <= SIDE:
        return images
    sides = [max(1, side * SIDE // max(height, width)) for side in (height, width)]
    small = F.interpolate(images.permute(0, 3, 1, 2).float(), sides, mode="area")
    return small.round().to(torch.uint8).permute(0, 2, 3, 1)


class Classifier(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        self.design = design(channels)
        for width, kernel, stride in self.design.layers:
            conv = nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False)
            layers += [conv, nn.BatchNorm2d(width), nn.ReLU()]
            channels = width
        pool = nn.AdaptiveAvgPool2d(self.design.pooled_side)
        project = nn.Linear(self.design.pooled_side**2 * channels, FEATURES)
        self.body = nn.Sequential(*layers, pool, nn.Flatten(), project, nn.ReLU())
        self.head = nn.Linear(FEATURES, classes)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 [B, H, W, C] to features [B, 64] and logits [B, classes]."""
        features = self.body(shrink(images).permute(0, 3, 1, 2) / 127.5 - 1)
        return features, self.head(features)


def _jitter(images: Tensor, generator: torch.Generator) -> Tensor:
    """Shift each image by up to two pixels, repeating its edge."""
    count, *sides = images.shape[:3]
    shifts = torch.randint(-2, 3, (2, count, 1), generator=generator)
    rows, columns = (
        (torch.arange(side) + shift).clamp(0, side - 1)
        for side, shift in zip(sides, shifts, strict=True)
    )
    return images[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]


class _Muon:
    """torch's own takes no convolution."""

    def __init__(self, weights: list[nn.Parameter], dtype: torch.dtype) -> None:
        self.weights, self.dtype = weights, dtype
        self.momenta = [torch.zeros_like(weight) for weight in weights]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for weight, momentum in zip(self.weights, self.momenta, strict=True):
            assert weight.grad is not None
            direction = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
            update = orthogonalise(direction.flatten(1)[None], self.dtype).view_as(weight)
            weight.mul_(1 - MUON_DECAY * rate).sub_(update, alpha=rate)


def fit(images: Tensor, labels: Tensor, classes: int, device: torch.device) -> Classifier:
    """Train on uint8 [N, H, W, C] images, which stay on the CPU."""
    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = Classifier(images.shape[-1], classes).to(device)
    plan, batches = model.design, math.ceil(len(images) / BATCH)
    epochs = max(plan.epochs, math.ceil(FEWEST_STEPS / batches))
    hidden = [p for p in model.parameters() if p.dim() == 4][1:]
    others = [p for p in model.parameters() if all(p is not weight for weight in hidden)]
    optimizer = torch.optim.AdamW(others, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=epochs * batches)
    bf16 = hardware.uses_bf16("auto", device)
    muon, left = _Muon(hidden, torch.bfloat16 if bf16 else torch.float32), epochs * batches
    for _ in range(epochs):
        for rows in torch.randperm(len(images), generator=generator).tensor_split(batches):
            with hardware.autocast(device, bf16):
                _, logits = model(_jitter(images[rows], generator).to(device))
            F.cross_entropy(logits.float(), labels[rows].to(device)).backward()
            optimizer.step()
            muon.step(plan.muon_lr * left / (epochs * batches))
            model.zero_grad()
            schedule.step()
            left -= 1
    return model.eval().requires_grad_(False)
