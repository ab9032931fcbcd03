"""Which of a set's captions stand for it in pictures."""

import numpy as np

from t2i_dist.data import order
from t2i_dist.data.prepared import Prepared

LOOKED_AT = 2000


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
