"""How many of a finished run's samples are copies of its training images."""

import math

import numpy as np
import torch

from t2i_dist.config import Config
from t2i_dist.data import order
from t2i_dist.data.prepared import EMPTY_CAPTION, Prepared
from t2i_dist.evaluation import neighbours
from t2i_dist.inference.pipeline import Pipeline, image_seeds
from t2i_dist.runtime.chunks import chunks

FEWEST_SAMPLES, MOST_SAMPLES = 16, 200
TRAINED_PER_SAMPLING_STEP = 100  # images, which keeps sampling under 1% of a run
VALUES_SEARCHED = 2**26  # about a second of decoding: all of MNIST
TRAINED_PER_SEARCHED = 500  # images; a longer run can afford a longer search
ALARMING = 0.2


def describe(pipeline: Pipeline, data: Prepared, config: Config) -> str:
    """Samples for training captions, against a number of training images that the run can afford.

    The images whose captions are asked for are always among those searched.
    """
    train, trained = data.train, config.train.steps * config.train.batch_size
    count = trained // (TRAINED_PER_SAMPLING_STEP * config.sample.steps)
    count = min(MOST_SAMPLES, max(FEWEST_SAMPLES, count))
    affordable = VALUES_SEARCHED // math.prod(data.shape.image), trained // TRAINED_PER_SEARCHED
    searched = min(len(train), max(count, min(trained, max(affordable))))

    def rows(positions: np.ndarray) -> np.ndarray:
        return order.samples_at(positions, len(train), config.run.seed)

    captions = train.first_captions(rows(np.arange(count)))
    seeds, [empty] = (
        image_seeds(data.strings(captions), 0),
        data.features(np.array([EMPTY_CAPTION])),
    )
    pixels = torch.cat(
        [
            pipeline.draw(data.features(captions[p]), [seeds[n] for n in p], config.sample, empty)
            for p in chunks(range(count), pipeline.batch_size)
        ]
    )
    queries = torch.cat([pixels, pixels.flip(2)]) if config.data.flip else pixels
    distances = neighbours.two_nearest(queries, train, map(rows, neighbours.parts(train, searched)))
    share = float(neighbours.are_copies(distances).view(-1, count).any(0).float().mean())
    line = f"{share:.0%} of {count} samples for training captions are copies of training images"
    if searched < len(train):
        line += f" ({searched:,} of {len(train):,} were searched)"
    advice = " The model has overfit: give it more images, or fewer train.steps."
    return f"{line}.{advice * (share > ALARMING)}"
