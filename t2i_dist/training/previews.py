"""The user's own prompts for the previews (`log.prompts`), and real pictures to set beside."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from t2i_dist.config import Config
from t2i_dist.data.prepared import Prepared
from t2i_dist.data.showcase import nearest_samples
from t2i_dist.errors import UserError
from t2i_dist.inference.sampling import read_prompts
from t2i_dist.methods import METHODS
from t2i_dist.runtime import pictures
from t2i_dist.text import prompts as prompt_cache
from t2i_dist.text.features import Features

MOST_PROMPTS = 32  # all are drawn at every preview, on the training's time
REAL_PICTURES = 2


def read(config: Config) -> tuple[str, ...]:
    if not config.log.prompts:
        return ()
    if not METHODS[config.method].generates:
        raise UserError(f"{config.recipe} makes no images from text. Leave log.prompts out.")
    try:
        prompts = read_prompts(Path(config.log.prompts))
    except UserError as error:
        raise UserError(
            f"{error}\nlog.prompts names a file with a prompt on each line; `log.prompts=` is none."
        ) from None
    if len(prompts) > MOST_PROMPTS:
        raise UserError(
            f"{config.log.prompts} has {len(prompts):,} prompts, and log.prompts takes at most "
            f"{MOST_PROMPTS}. For more, use `t2i-dist sample RUN --prompts FILE`."
        )
    for prompt in prompts:
        prompt_cache.check(prompt)
    return tuple(prompts)


def encode(prompts: Sequence[str], data: Prepared) -> list[Features]:
    """On the CPU, since the GPU's memory has been planned for training."""
    return prompt_cache.Prompts(data.shape.text, torch.device("cpu"), {}).features(prompts)


def real_rows(features: Sequence[Features], data: Prepared) -> list[pictures.Row]:
    """For each prompt, the nearest training caption, and the pictures of the nearest few."""
    samples, captions = nearest_samples(data, features, REAL_PICTURES)
    return [
        (caption, [data.train.own_images(np.array([row]))[0] for row in rows])
        for caption, rows in zip(data.strings(captions), samples, strict=True)
    ]


def sheet(made: Sequence[pictures.Row], real: Sequence[pictures.Row]) -> Image.Image:
    titles = "Samples", "Real: nearest captions"
    height = max(image.shape[0] for _, images in (*made, *real) for image in images)
    pairs = zip((made, real), titles, strict=True)
    return pictures.beside([pictures.grid(rows, title, height) for rows, title in pairs])
