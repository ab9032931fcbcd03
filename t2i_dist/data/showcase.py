"""What a set is like, from a few of its samples."""

from collections.abc import Sequence

import numpy as np

from t2i_dist.data import order
from t2i_dist.data.prepared import Prepared
from t2i_dist.runtime.chunks import chunks
from t2i_dist.text.features import Features

LOOKED_AT = 2000
MEASURED_IMAGES = 256
COMPARED_IMAGES, COMPARED_SIDE = 1024, 16
TELLING = 0.75  # squared distance to the image of the nearest caption, over that to any
FLAT_IN_PHOTOGRAPHS = 0.2  # CIFAR-10 has 3% such pixels, and the emoji and Fashion-MNIST over 35%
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


def drawn_captions(data: Prepared, rows: np.ndarray) -> np.ndarray:
    """For each of these training samples, the number of one of its captions."""
    samples = data.train.samples[rows]
    picks = order.uniform(np.arange(len(rows)), 0, "caption") * samples["captions"]
    return data.lists[samples["first"] + picks.astype(np.int64)]


def nearest_samples(
    data: Prepared, prompts: Sequence[Features], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each prompt, the training samples with the nearest captions, and the nearest of those.

    Nearness is the cosine of centred pooled vectors. Only some of a large set is searched.
    """
    rows = order.samples_at(np.arange(min(len(data.train), LOOKED_AT)), len(data.train), 0)
    captions = np.stack([data.train.first_captions(rows), drawn_captions(data, rows)])
    distinct, places = np.unique(captions, return_inverse=True)
    pooled = np.float32(
        [
            own[0].copy()
            for part in chunks(range(len(distinct)))
            for own in data.features(distinct[part])
        ]
    )
    centre = pooled.mean(0)
    known = (pooled - centre) / (np.linalg.norm(pooled - centre, axis=1, keepdims=True) + 1e-6)
    closeness = ((np.float32([own[0] for own in prompts]) - centre) @ known.T)[:, places.ravel()]
    by_sample = closeness.reshape(len(prompts), *captions.shape).max(1)
    best = np.argsort(-by_sample, axis=1, kind="stable")[:, :count]
    return rows[best], captions.ravel()[closeness.argmax(1)]


def _measured(data: Prepared) -> np.ndarray:
    count = len(data.train)
    return data.train.images(order.samples_at(np.arange(min(count, MEASURED_IMAGES)), count, 0))


def looks_like_photographs(data: Prepared) -> bool:
    """Few pixels equal their neighbour. Drawings and cut-outs have wide flat areas."""
    pixels = _measured(data)
    return bool((pixels[:, :, 1:] == pixels[:, :, :-1]).all(-1).mean() < FLAT_IN_PHOTOGRAPHS)


def looks_like_digits(data: Prepared) -> bool:
    """Small, grey, and nearly all black or white."""
    if data.shape.channels > 1 or max(data.shape.sides) > LARGEST_DIGIT:
        return False
    pixels = _measured(data)
    return bool(np.mean(pixels == pixels.clip(*MID_TONES)) < DIGIT_MID_TONES)


def caption_distance(data: Prepared) -> float:
    """How far an image is from that of the nearest caption: about 1 if captions tell nothing."""
    count = len(data.train)
    rows = order.samples_at(np.arange(min(count, COMPARED_IMAGES)), count, 0)
    stride = max(1, min(data.shape.sides) // COMPARED_SIDE)
    images = (data.train.images(part)[:, ::stride, ::stride] for part in np.array_split(rows, 16))
    pixels = np.concatenate(list(images), dtype=np.float32).reshape(len(rows), -1)
    pooled = np.float32([own[0] for own in data.features(data.train.first_captions(rows))])
    pooled -= pooled.mean(0)
    closeness = pooled @ pooled.T / (np.linalg.norm(pooled, axis=1) + 1e-6)
    np.fill_diagonal(closeness, -np.inf)
    nearest = np.square(pixels - pixels[closeness.argmax(1)]).mean()
    return float(nearest / max(1, 2 * pixels.var(0).mean()))


def has_own_captions(data: Prepared) -> bool:
    """Whether most images have a caption that no other has."""
    return data.shape.captioned and 2 * len(data.captions) > len(data.train) > 2


def captions_fix_images(data: Prepared) -> bool:
    """Whether the images' own captions tell much of their pixels."""
    return has_own_captions(data) and caption_distance(data) < TELLING
