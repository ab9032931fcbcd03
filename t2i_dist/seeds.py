"""Random numbers that depend on what they are for, and not on what was drawn before."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

BLOCKS = 8  # a global batch is seeded in at most this many blocks
SMALLEST_BLOCK = 32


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
    """Draws for some rows of a batch, in which each block of rows has a generator of its own."""

    def __init__(
        self, generators: list[torch.Generator], block: int, rows: slice, device: torch.device
    ) -> None:
        self.generators, self.block, self.rows, self.device = generators, block, rows, device

    @classmethod
    def for_step(
        cls, seed: int, step: int, global_batch: int, rows: range, device: torch.device
    ) -> "Noise":
        """A row gets the same numbers however the global batch is split. They are made in place."""
        block = max(SMALLEST_BLOCK, -(-global_batch // BLOCKS))
        first, last = rows[0] // block, rows[-1] // block
        home = device if device.type == "cuda" else "cpu"
        generators = [
            torch.Generator(home).manual_seed(derive("step", seed, step, number))
            for number in range(first, last + 1)
        ]
        start = rows.start - first * block
        return cls(generators, block, slice(start, start + len(rows)), device)

    @classmethod
    def for_images(cls, seeds: Sequence[int], device: torch.device) -> "Noise":
        """A seed for each image. The CPU draws, so that every device makes the same picture."""
        return cls([torch.Generator().manual_seed(seed) for seed in seeds], 1, slice(None), device)

    def normal(self, *shape: int) -> Tensor:
        """[rows, *shape] from N(0, 1)."""
        return self._draw(torch.randn, shape)

    def uniform(self, *shape: int) -> Tensor:
        """[rows, *shape] from [0, 1)."""
        return self._draw(torch.rand, shape)

    def image(self, channels: int, side: int) -> Tensor:
        """Normal [rows, channels, side, side], in channels-last memory."""
        return self.normal(side, side, channels).permute(0, 3, 1, 2)

    def _draw(self, draw: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        blocks = [
            draw(self.block, *shape, generator=generator, device=generator.device)
            for generator in self.generators
        ]
        return torch.cat(blocks)[self.rows].to(self.device, non_blocking=True)
