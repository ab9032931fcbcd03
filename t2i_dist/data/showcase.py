"""What a set is like, from a few of its samples."""

import numpy as np

from t2i_dist.data import order
from t2i_dist.data.prepared import Prepared

LOOKED_AT = 2000
MEASURED_IMAGES = 256
LARGEST_DIGIT = 32  # pixels a side
MID_TONES = 32, 223
DIGIT_MID_TONES = 0.2  # the share of pixels that MNIST stays under, and Fashion-MNIST is far over


def showcase(data: Prepared, rows: int = 10, columns: int = 10) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of some first captions, and for each, `columns` training samples that have it.

    Labels come in their own order, so MNIST's are "0" to "9".
    """
    samples = order.samples_at(np.arange(min(len(data.train), LOOKED_AT)), len(data.train), 0)
    captions = data.train.first_captions(samples)
    firsts = np.sort(np.unique(captions, return_index=True)[1])
    if not data.manifest["captioned"]:
        firsts = firsts[np.argsort(data.train.samples["label"][samples[firsts]])]
    chosen = captions[firsts[:rows]]
    return chosen, np.stack([np.resize(samples[captions == number], columns) for number in chosen])


def looks_like_digits(data: Prepared) -> bool:
    """Small, grey, and nearly all black or white."""
    if data.shape.channels > 1 or max(data.shape.sides) > LARGEST_DIGIT:
        return False
    count = len(data.train)
    pixels = data.train.images(order.samples_at(np.arange(min(count, MEASURED_IMAGES)), count, 0))
    return bool(np.mean(pixels == pixels.clip(*MID_TONES)) < DIGIT_MID_TONES)
