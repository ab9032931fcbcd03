"""Nearest neighbours in pixels: for novelty, copies and the caption match."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from t2i_dist.data.prepared import Split
from t2i_dist.evaluation import classifier, metrics
from t2i_dist.evaluation.subjects import draw_rows
from t2i_dist.runtime import hardware
from t2i_dist.runtime.chunks import chunks

VALUES_AT_ONCE = 2**23
COPY_RATIO = 3  # a copy is this many times nearer to one training image than to the next
MATCH_CANDIDATES = 2000


def parts(split: Split, count: int) -> Iterable[np.ndarray]:
    """`range(count)`, in as many of the split's images as may be decoded at once."""
    return chunks(range(count), max(1, VALUES_AT_ONCE // math.prod(split.data.shape.image)))


def two_nearest(pixels: Tensor, split: Split, rows: Iterable[np.ndarray]) -> Tensor:
    """[N, 2]: each uint8 image's distances to its nearest two among these rows of the split."""
    least = torch.full((len(pixels), 2), torch.inf, device=pixels.device)
    for part in rows:
        distances, _ = metrics.nearest(pixels, hardware.upload(split.images(part), pixels.device))
        least = torch.cat([least, distances], 1).sort().values[:, :2]
    return least


def are_copies(distances: Tensor) -> Tensor:
    """From `two_nearest`. With a single training image there is no next, and only equals count."""
    return COPY_RATIO * distances[:, 0] <= distances[:, 1].nan_to_num(posinf=0)


class Matcher:
    """Whether an image's nearest test image has the caption that was asked for."""

    def __init__(self, test: Split, device: torch.device) -> None:
        rows = draw_rows(test, MATCH_CANDIDATES, 0)
        decoded = (torch.from_numpy(test.images(rows[part])) for part in parts(test, len(rows)))
        self.images = torch.cat([classifier.shrink(images) for images in decoded]).to(device)
        self.captions = test.data.strings(test.first_captions(rows))
        self.counts = Counter(self.captions)

    def __call__(self, pixels: Tensor, asked: Sequence[str]) -> Tensor:
        """[N, 2]: 1 for a match, and its chance, which is 0 if no test image has the caption."""
        _, nearest = metrics.nearest(classifier.shrink(pixels), self.images)
        found = zip(asked, nearest[:, 0].tolist(), strict=True)
        total = len(self.captions)
        return torch.tensor([(self.captions[n] == c, self.counts[c] / total) for c, n in found])
