"""The defaults that follow from measuring the training set, and from the device."""

import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch

from t2i_dist.config import Config
from t2i_dist.data import showcase
from t2i_dist.data.prepared import Prepared
from t2i_dist.data.shape import Shape
from t2i_dist.errors import UserError
from t2i_dist.methods.autoencoding import Autoencoding
from t2i_dist.methods.projected import cheap_side
from t2i_dist.runs import model_file

type Settings = dict[str, Any]  # by dotted key

# Memorising starts after a number of steps that grows in proportion to the set's size.
MOST_EPOCHS, MOST_REGRESSING_EPOCHS = 80, 50
FEWEST_STEPS = 50
FEW_FOR_A_GAN = 1500  # images; on fewer, a discriminator alone teaches it next to nothing
BRIEF_MINUTES = 5  # on a CPU, a shorter run does better with a smaller network
FOR_PICTURES = ("diffusion", "dcgan")
TOKENS = {"transformer": 64, "transformer-256": 256}
# Settings of the convolutional discriminator alone. Giving one asks for that discriminator.
CONVOLUTIONAL = {"discriminator_hidden", "discriminator_norm", "lean", "head", "group"}
CONVOLUTIONAL |= {"instance_noise", "feature_weight", "text"}


def _labelled_digits(config: Config) -> Settings:
    """A caption's words say no more than its class, so the U-Net need not attend to them."""
    is_unet = config.method == "flow" and config.model.get("backbone", "unet") == "unet"
    if config.origin != "diffusion" or not is_unet:
        return {}
    return {
        "model.attention": 0,
        "train.steps": 2700,
        "optim.ema": 0.05,
        "sample.guidance": 1.85,
        "sample.guided_times": [0.55, 0.88],
        "sample.temperature": 1.07,
    }


def _diffusion(shape: Shape, fixed: bool, on_gpu: bool) -> Settings:
    """Wider than for digits, and with a last step that a discriminator trains."""
    scale, wider = math.sqrt(shape.pixels) / 32, 1 + on_gpu
    patch = 2 if scale < 1.5 or (on_gpu and scale < 3) else 4 if scale < 5 else 8
    # A caption that fixes its image is learned at high noise, where nothing else tells the image.
    mean = 0.8 if fixed else 0.3
    return {
        "model.patch": patch,
        "model.width": wider * (64 if patch > 2 else 32 if fixed else 48),
        "model.widest": wider * 96,
        "model.blocks": wider,
        "model.core_width": wider * (384 if shape.captioned else 192),
        "model.text_width": wider * (256 if fixed else 128 if shape.captioned else 64),
        "model.embedding_width": wider * (192 if shape.captioned else 96),
        # Neighbouring pixels average noise away, so a larger image needs more of it.
        "model.time_mean": round(mean + 0.5 * math.log(max(1, scale)), 2),
        "model.time_std": 1.2 if fixed else 1.0,
        "model.finishing_share": 0.15 if fixed else 0.22,
        "model.finishing_weight": 0.2 if fixed else 0.25,
        "data.caption_dropout": 0.05 if fixed else 0.1,
        "train.steps": 40_000 if on_gpu else 8400 if fixed else 4600,
        "train.batch_size": 128 if on_gpu else 48,
        "optim.lr": 2e-3 / wider,
        "optim.muon_lr": 0.02 / wider,
        "optim.decay": 0.4,
        "optim.ema": 0.03,
        "sample.steps": 8 if fixed else 12,
        "sample.guidance": 3.0 if fixed else 6.0,
        "sample.guided_times": [0.4, 1.0 if fixed else 0.75],
        "sample.temperature": 1.0 if fixed else 1.05,
    }


def _photographs(usual: Settings, shape: Shape, on_gpu: bool, minutes: float | None) -> Settings:
    """The U-Net corrects a linear denoiser, and a weak one guides it. No discriminator is used."""
    brief = not on_gpu and (minutes or math.inf) < BRIEF_MINUTES
    width = 128 if on_gpu else 48 if brief and usual["model.patch"] == 2 else 64
    return usual | {
        "model.spectral": True,
        "model.width": width,
        "model.widest": 2 * width,
        "model.core_width": 0,  # it only unsettles training here
        "model.attention": int(shape.captioned),
        "model.self_attention": 2 if on_gpu else int(not brief),
        "model.norm": on_gpu,
        "model.time_mean": round(usual["model.time_mean"] - 0.5, 2),
        "model.finishing_share": 0.0,
        "model.weak_every": 0 if brief else 8,  # in a brief run it would learn too little
        "train.steps": 40_000 if on_gpu else 9000,
        "train.batch_size": 128 if on_gpu else 24 if brief else 32,
        "optim.decay": 0.6,
        "sample.guidance": 2.0 if on_gpu else 5.0 if brief else 4.0,
        "sample.autoguidance": 0.0 if brief else 0.75,
        "sample.guided_times": [0.3, 0.8],
        "sample.temperature": 1.04 if brief else 1.0,
    }


def _dcgan(shape: Shape, regresses: bool, on_gpu: bool) -> Settings:
    """On frozen features. Where it `regresses`, it first learns each caption's image."""
    wider = 1 + on_gpu
    usual = {
        "model.projected": True,
        "model.width": wider * (48 if shape.pixels < 48**2 else 32),
        "model.noise_width": 64,
        "model.text_scale": 0.25,
        "model.discriminator_width": wider * 32,
        "model.discriminator_rate": 1.0,
        "model.perceived_stages": 4,
        "train.steps": 40_000 if on_gpu else 4600,
        "train.batch_size": 64 if on_gpu else 24,
        "optim.lr": 2e-3,
        "optim.muon_lr": 0.0,
        "optim.betas": [0.0, 0.99],
        "optim.decay": 0.5,
        "optim.ema": 0.1,
    }
    regressing = {
        "model.text_width": 128,
        "model.text_scale": 1.0,
        "model.noise_width": 32,
        "model.perceived_side": cheap_side(shape),
        "model.perceived_stages": 3,
        "model.regression_share": 0.6,
        "model.pixel_weight": 20.0,
        "model.perceptual_weight": 4.0,
        "model.spacing_weight": 0.0,
        "model.caption_weight": 0.0,
        "model.discriminator_rate": 2.0,
        "train.steps": 40_000 if on_gpu else 7000,
        "train.batch_size": wider * 32,
        "optim.muon_lr": 0.015,
        "optim.betas": [0.7, 0.99],
        "optim.decay": 0.6,
        "optim.ema": 0.03,
    }
    return usual | (regressing if regresses else {})


def _for_pictures(config: Config, data: Prepared) -> Settings:
    fixed, on_gpu = showcase.captions_fix_images(data), torch.cuda.is_available()
    if config.origin == "dcgan":
        few = len(data.train) < FEW_FOR_A_GAN and showcase.has_own_captions(data)
        return _dcgan(data.shape, fixed or few, on_gpu)
    usual = _diffusion(data.shape, fixed, on_gpu)
    if fixed or not showcase.looks_like_photographs(data):
        return usual
    return _photographs(usual, data.shape, on_gpu, config.train.minutes)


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


def for_student(config: Config, given: Collection[str]) -> Settings:
    """`distill` follows its teacher, as its set may not be known yet. The recipe suits digits."""
    if config.origin != "distill" or not config.teacher or config.preset == "digits":
        return {}
    try:
        teacher = model_file.read(Path(config.teacher)).metadata.spec
    except UserError:  # the preflight reports it
        return {}
    is_transformer = teacher.model.get("backbone") == "transformer"
    is_colour = teacher.shape.channels > 1 or teacher.model.get("finishing_share")
    if not (is_colour or is_transformer or teacher.teacher or config.preset == "pictures"):
        return {}
    found: Settings = {"model.squash": False, "model.first_time": 0.9, "train.batch_size": 32}
    if is_transformer:
        # It predicts the velocity, so one step leaves its input's noise in the image.
        return found | {"model.student_steps": 4, "model.teacher_guidance": teacher.sample.guidance}
    if teacher.teacher or config.start_from or any(f"model.{n}" in given for n in CONVOLUTIONAL):
        return found
    return found | {
        "model.projected": True,
        "model.discriminator_width": 32,
        "model.discriminator_rate": 10.0,
        "model.adversarial_weight": 0.25,
    }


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
        preset = "digits" if own or showcase.looks_like_digits(data) else "pictures"
    found = _for_pictures(config, data) if preset == "pictures" else {}
    if preset == "digits" and not data.shape.captioned:
        found = _labelled_digits(config)
    batch = config.train.batch_size
    if "train.batch_size" not in given:
        batch = found.get("train.batch_size", batch)
    epochs = MOST_REGRESSING_EPOCHS if "model.regression_share" in found else MOST_EPOCHS
    most = max(FEWEST_STEPS, epochs * len(data.train) // batch)
    steps = min(most, found.get("train.steps", config.train.steps))
    return found | {"preset": preset, "train.steps": steps}
