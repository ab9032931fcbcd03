"""Text features, one caption at a time and in batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_CHARACTERS = 10_000
LENGTH_STEP = 8

type Features = NDArray[np.float16]
"""One caption's [1 + tokens, width]: the pooled vector, then a row for each token."""


def padded_length(tokens: int) -> int:
    """Long captions are padded to a multiple of 8 tokens, so that few shapes occur."""
    return tokens if tokens < LENGTH_STEP else -(-tokens // LENGTH_STEP) * LENGTH_STEP


class Text(NamedTuple):
    """A batch of captions."""

    features: Tensor  # [B, 1 + L, width] float16, padded with zeros
    mask: Tensor  # [B, L], true at real tokens

    @property
    def pooled(self) -> Tensor:
        return self.features[:, 0]

    @property
    def tokens(self) -> Tensor:
        return self.features[:, 1:]

    @classmethod
    def pad(cls, captions: Sequence[Features], length: int | None = None) -> "Text":
        lengths = torch.tensor([len(caption) - 1 for caption in captions])
        length = length or int(lengths.max())
        features = np.zeros((len(captions), 1 + length, captions[0].shape[1]), np.float16)
        for row, caption in zip(features, captions, strict=True):
            row[: len(caption)] = caption
        return cls(torch.from_numpy(features), torch.arange(length) < lengths[:, None])

    def take(self, rows: Tensor | slice) -> "Text":
        return Text(self.features[rows], self.mask[rows])

    def to(self, device: torch.device) -> "Text":
        return Text(*(tensor.to(device, non_blocking=True) for tensor in self))
