"""The defaults of `diffusion` and `dcgan` that follow from measuring the training set."""

import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np

from t2i_dist.config import Config
from t2i_dist.data import order
from t2i_dist.data.prepared import Prepared
from t2i_dist.data.shape import Shape
from t2i_dist.errors import UserError
from t2i_dist.methods.autoencoding import Autoencoding
from t2i_dist.runs import model_file

type Settings = dict[str, Any]  # by dotted key

MEASURED_IMAGES = 256
LARGEST_DIGIT = 32  # pixels a side
MID_TONES = 32, 223
DIGIT_MID_TONES = 0.2  # the share of pixels that MNIST stays under, and Fashion-MNIST is far over
# Memorising starts after a number of steps that grows in proportion to the set's size.
MOST_EPOCHS = {"diffusion": 100, "dcgan": 100}
FEWEST_STEPS = 200
TOKENS = {"transformer": 64, "transformer-256": 256}
# Settings of the convolutional discriminator alone. Giving one asks for that discriminator.
CONVOLUTIONAL = {"discriminator_hidden", "discriminator_norm", "lean", "head", "group"}
CONVOLUTIONAL |= {"instance_noise", "feature_weight", "text"}


def looks_like_digits(data: Prepared) -> bool:
    """Small, grey, and nearly all black or white."""
    if data.shape.channels > 1 or max(data.shape.sides) > LARGEST_DIGIT:
        return False
    count = len(data.train)
    pixels = data.train.images(order.samples_at(np.arange(min(count, MEASURED_IMAGES)), count, 0))
    return bool(np.mean(pixels == pixels.clip(*MID_TONES)) < DIGIT_MID_TONES)


def _diffusion(shape: Shape) -> Settings:
    """Wider than for digits, and trained at the lower noise where pictures have their detail."""
    scale = math.sqrt(shape.pixels) / 32
    patch = 2 if scale < 1.5 else 4 if scale < 5 else 8
    return {
        "model.patch": patch,
        "model.width": 48 if patch == 2 else 64,
        "model.widest": 96,
        "model.core_width": 256 if shape.captioned else 128,
        # Neighbouring pixels average noise away, so a larger image needs more of it.
        "model.time_mean": round(-0.2 + 0.5 * math.log(max(1, scale)), 2),
        "model.time_std": 1.0,
        "model.perceptual_weight": 6.0,
        "train.steps": 3500,
        "train.batch_size": 48,
        "optim.lr": 2e-3,
        "optim.muon_lr": 0.02,
        "sample.guidance": 3.0,
        "sample.guided_times": [0.1, 0.8],
        "sample.temperature": 1.0,
    }


def _dcgan(shape: Shape) -> Settings:
    return {
        "model.projected": True,
        "model.width": 48 if shape.pixels < 48**2 else 32,
        "model.noise_width": 64,
        "model.text_scale": 0.5,
        "model.discriminator_width": 48,
        "model.discriminator_rate": 1.0,
        "train.steps": 2800,
        "train.batch_size": 32,
        "optim.lr": 2e-3,
        "optim.muon_lr": 0.0,
        "optim.betas": [0.0, 0.99],
        "optim.decay": 0.3,
        "optim.ema": 0.1,
    }


FOR_PICTURES = {"diffusion": _diffusion, "dcgan": _dcgan}


def _transformer(config: Config, data: Prepared) -> Settings:
    """The patch that gives about as many tokens as the recipe is sized for."""
    shape = data.shape
    with suppress(UserError):  # the preflight reports it
        if (
            config.teacher
            and not (teacher := model_file.read(Path(config.teacher)).method()).generates
        ):
            shape = cast(Autoencoding, teacher).codec.latent_shape(shape)
    patch = math.sqrt(shape.pixels / TOKENS[config.origin or ""])
    return {"model.patch": 2 ** min(5, max(0, round(math.log2(patch))))}


def choose(config: Config, folder: Path, given: Collection[str]) -> Settings:
    """What takes the shipped recipe's place. The keys that the user has `given` still win."""
    if config.origin in TOKENS:
        return _transformer(config, Prepared(folder))
    if config.origin not in FOR_PICTURES:
        return {}
    preset, data = config.preset, Prepared(folder)
    if preset == "auto":
        own = any(f"model.{name}" in given for name in CONVOLUTIONAL)
        own |= config.model.get("backbone", "unet") != "unet"
        own |= config.method not in ("flow", "gan")
        preset = "digits" if own or looks_like_digits(data) else "pictures"
    found = FOR_PICTURES[config.origin or ""](data.shape) if preset == "pictures" else {}
    batch = config.train.batch_size
    if "train.batch_size" not in given:
        batch = found.get("train.batch_size", batch)
    most = max(FEWEST_STEPS, MOST_EPOCHS[config.origin or ""] * len(data.train) // batch)
    steps = min(most, found.get("train.steps", config.train.steps))
    return found | {"preset": preset, "train.steps": steps}
