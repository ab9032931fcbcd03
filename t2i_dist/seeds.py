"""Random numbers that depend on what they are for, and not on what was drawn before."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

WORD = 2**32 - 1
UNIFORM_BITS = 23  # so that every value, with a half added, is exact in fp32


def derive(*key: int | str) -> int:
    """A 63-bit seed for the purpose that `key` names."""
    return int.from_bytes(hashlib.blake2b(ascii(key).encode(), digest_size=8).digest()) >> 1


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Seed the CPU's global generator, for initial weights, and put it back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(*key))
        yield


class Noise:
    """Random numbers for the rows of a batch. Each row has a stream of its own."""

    def normal(self, *shape: int) -> Tensor:
        """[rows, *shape] from N(0, 1)."""
        raise NotImplementedError

    def uniform(self, *shape: int) -> Tensor:
        """[rows, *shape] from [0, 1)."""
        raise NotImplementedError

    def image(self, channels: int, height: int, width: int) -> Tensor:
        """Normal [rows, channels, height, width], in channels-last memory."""
        return self.normal(height, width, channels).permute(0, 3, 1, 2)


class StepNoise(Noise):
    """For training: a hash of each row's key, and of how many numbers the row has drawn.

    There is no generator, so the draws compile into the loss's kernels, and a CUDA graph gets new
    noise from new keys. `keys` are int64 [rows, 2], each under 2³¹, on the device.
    """

    def __init__(self, keys: Tensor) -> None:
        self.keys, self.drawn = keys, 0

    def uniform(self, *shape: int) -> Tensor:
        first, self.drawn = self.drawn, self.drawn + math.prod(shape)
        x = self.keys[:, :1] + torch.arange(first, self.drawn, device=self.keys.device)
        # Two xorshift-multiply rounds on 32 bits, in which no product overflows an int64.
        x = ((x ^ (x >> 16)) * 0x21F0AAAD) & WORD
        x = ((x ^ (x >> 15) ^ self.keys[:, 1:]) * 0x735A2D97) & WORD
        top = (x >> (32 - UNIFORM_BITS)).float()
        return top.add_(0.5).mul_(2.0**-UNIFORM_BITS).view(len(self.keys), *shape)

    def normal(self, *shape: int) -> Tensor:
        """By the Box-Muller transform, which makes two from each pair of uniform numbers."""
        count = math.prod(shape)
        first, second = self.uniform(2, -(-count // 2)).unbind(1)
        radius, angle = (-2 * first.log()).sqrt(), 2 * math.pi * second
        both = torch.cat([radius * angle.cos(), radius * angle.sin()], 1)
        return both[:, :count].reshape(len(self.keys), *shape)


class ImageNoise(Noise):
    """For sampling: a generator an image. The CPU draws, so every device makes the same picture."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self.device = device
        self.history: list[tuple[Callable[..., Tensor], tuple[int, ...]]] = []

    def normal(self, *shape: int) -> Tensor:
        return self.draw(torch.randn, shape)

    def uniform(self, *shape: int) -> Tensor:
        return self.draw(torch.rand, shape)

    def draw(self, kind: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        self.history.append((kind, shape))
        rows = [kind(1, *shape, generator=generator) for generator in self.generators]
        return torch.cat(rows).to(self.device, non_blocking=True)
