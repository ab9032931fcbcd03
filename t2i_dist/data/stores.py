"""Image stores: from a split's row numbers to the tensors that a method trains on."""

from typing import Protocol

import numpy as np
from torch import Tensor

from t2i_dist.data.batch import to_signed
from t2i_dist.data.prepared import Split


class ImageStore(Protocol):
    """Arrays of one type, and one shape a bucket. It may mirror in `locate` or in `to_input`."""

    def __len__(self) -> int: ...

    def locate(self, rows: np.ndarray, flips: np.ndarray) -> np.ndarray:
        """The places in the store of these rows of the split."""

    def read(self, places: np.ndarray) -> np.ndarray:
        """[N, H, W, C], as stored, of one bucket. It may be called from several threads."""

    def to_input(self, stored: Tensor, flips: Tensor) -> Tensor:
        """To float [N, C, H, W] in channels-last memory, on the device, with no sync."""


class Shards:
    """The pixels in a prepared set's own shards, or in the user's tars."""

    def __init__(self, split: Split, flip: bool) -> None:
        self.split, self.flip = split, flip

    def __len__(self) -> int:
        return len(self.split)

    def locate(self, rows: np.ndarray, flips: np.ndarray) -> np.ndarray:
        return rows

    def read(self, places: np.ndarray) -> np.ndarray:
        return self.split.own_images(places)

    def to_input(self, stored: Tensor, flips: Tensor) -> Tensor:
        if self.flip:
            stored = stored.flip(2).where(flips.view(-1, 1, 1, 1), stored)
        return to_signed(stored)
