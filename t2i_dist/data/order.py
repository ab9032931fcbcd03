"""Which sample stands at each position of a run, computed with no state and no table."""

import math
from collections.abc import Sequence

import numpy as np

from t2i_dist.seeds import derive

ROUNDS = 4


def _mix(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser, on uint64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def uniform(positions: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """A number in [0, 1) for each position."""
    return (_mix(_mix(positions.astype(np.uint64)) + derive(purpose, seed)) >> 11) / 2**53


def keys(positions: np.ndarray, seed: int) -> np.ndarray:
    """Two 31-bit numbers for each position: the key of its noise."""
    words = _mix(_mix(positions.astype(np.uint64)) + derive("noise", seed)).view(np.uint32)
    return (words >> 1).astype(np.int64).reshape(-1, 2)


def samples_at(positions: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each stretch of `count` positions is an epoch, and holds every sample once.

    An epoch's permutation is a Feistel network on a rectangle of at least `count` cells. The few
    values that land past the last sample go through it again.
    """
    epochs, values = np.divmod(positions.astype(np.uint64), np.uint64(count))
    keys = _mix(_mix(epochs) + derive("order", seed))
    width = math.isqrt(count - 1) + 1
    height = -(-count // width)
    pending = np.arange(len(values))
    while len(pending):
        key = keys[pending]
        row, column = np.divmod(values[pending], np.uint64(width))
        for turn in range(ROUNDS):
            row = (row + (_mix(key + column + (2 * turn << 32)) >> 1)) % height
            column = (column + (_mix(key + row + (2 * turn + 1 << 32)) >> 1)) % width
        values[pending] = row * width + column
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


def bucket_at(step: int, sizes: Sequence[int]) -> tuple[int, int]:
    """The bucket of a step, from 0 on, and how many earlier steps had that bucket.

    Each bucket takes its share of the steps that those before it leave, evenly spaced.
    """
    left = sum(sizes)
    for bucket, size in enumerate(sizes):
        earlier = step * size // left
        if (step + 1) * size // left > earlier:
            return bucket, earlier
        step, left = step - earlier, left - size
    raise ValueError("no bucket holds a sample")
