"""A small classifier of the real images, which judges generated ones and never helps make them.

Its shape, seed and training are fixed: changing any of them moves every score, so bump `NAME`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAME = "cnn4-v1"
SIDE = 32  # larger images are scaled down to this
FEATURES = 64
BATCH = 128
EPOCHS = 4
MOST_IMAGES = 100_000
FEWEST_STEPS = 60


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
        for width, kernel, stride in [(24, 5, 2), (32, 3, 1), (64, 3, 2), (64, 3, 2)]:
            conv = nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False)
            layers += [conv, nn.BatchNorm2d(width), nn.ReLU()]
            channels = width
        pool = nn.AdaptiveAvgPool2d(4)
        project = nn.Linear(16 * channels, FEATURES)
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


def fit(images: Tensor, labels: Tensor, classes: int, device: torch.device) -> Classifier:
    """Train on uint8 [N, H, W, C] images, which stay on the CPU."""
    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = Classifier(images.shape[-1], classes).to(device)
    batches = math.ceil(len(images) / BATCH)
    epochs = max(EPOCHS, math.ceil(FEWEST_STEPS / batches))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=epochs * batches)
    for _ in range(epochs):
        for rows in torch.randperm(len(images), generator=generator).tensor_split(batches):
            _, logits = model(_jitter(images[rows], generator).to(device))
            F.cross_entropy(logits, labels[rows].to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return model.eval().requires_grad_(False)
