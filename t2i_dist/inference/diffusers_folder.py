"""A latent transformer as a folder that diffusers' `PRXPipeline` loads, without this package."""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any, cast

import torch

from t2i_dist.errors import UserError
from t2i_dist.methods.latent import Latent
from t2i_dist.models import pretrained_codec, prx
from t2i_dist.models.text_reader import LinearReader
from t2i_dist.models.transformer import Transformer
from t2i_dist.runs.model_file import ModelFile, ModelSpec
from t2i_dist.runtime import files, hub
from t2i_dist.text import encoders
from t2i_dist.text.t5 import T5

CARD = "README.md"


def obstacle(spec: ModelSpec) -> str | None:
    """Why such a model cannot be exported to diffusers, or None if it can. It loads nothing."""
    if spec.method not in ("flow", "latent"):
        return f"diffusers has no pipeline for the method {spec.method}"
    lacks = []
    if spec.model.get("backbone") != "transformer":
        lacks.append("the transformer (train --config transformer)")
    if not spec.shape.text.name.startswith(f"{T5.kind}:"):
        lacks.append("a T5 text encoder (prepare --text google/flan-t5-base)")
    if not spec.teacher or spec.teacher.method != "pretrained":
        lacks.append("a diffusers autoencoder (prepare --autoencoder stabilityai/sd-vae-ft-mse)")
    return f"it needs {' and '.join(lacks)}" if lacks else None


def call_arguments(spec: ModelSpec) -> dict[str, Any]:
    """With these, the pipeline samples as the model does by default.

    It takes only sides that whole patches fill, and no guidance under 1.
    """
    assert spec.teacher
    multiple = spec.teacher.model["factor"] * spec.model["patch"]
    sides = spec.sample.size or spec.shape.sides[::-1]
    width, height = (side + -side % multiple for side in sides)
    return {
        "width": width,
        "height": height,
        "num_inference_steps": spec.sample.steps,
        "guidance_scale": max(1.0, spec.sample.guidance),
        "use_resolution_binning": False,
        "skip_text_cleaning": True,
    }


def _pipeline(model: ModelFile) -> Any:
    from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, PRXPipeline

    spec, method = model.metadata.spec, cast(Latent, model.method())
    assert spec.teacher
    text = cast(T5, encoders.by_spec(spec.shape.text)(torch.device("cpu")))
    text.tokenizer.model_max_length = spec.shape.text.length
    folder = pretrained_codec.download(spec.teacher.model["identity"])
    vae = AutoencoderKL.from_pretrained(folder, use_safetensors=True)
    mean, scale = method.statistics
    vae.register_to_config(scaling_factor=float(scale), shift_factor=float(mean))
    reader = cast(LinearReader, method.denoiser.reader)
    shift = method.shift(method.drawn_sides(spec.sample))
    return PRXPipeline(
        transformer=prx.convert(cast(Transformer, method.backbone), reader),
        scheduler=FlowMatchEulerDiscreteScheduler(shift=shift),
        text_encoder=text.network,
        tokenizer=text.tokenizer,
        vae=vae,
        default_sample_size=call_arguments(spec)["height"],
    )


def _forget_paths(folder: Path) -> None:
    """The libraries note where each part was loaded from, and the folder is for sharing."""
    for path in folder.glob("*/*config.json"):
        config = json.loads(path.read_bytes())
        files.write_json(path, {k: v for k, v in config.items() if "name_or_path" not in k}, 2)


def check(model: ModelFile, out: Path) -> None:
    if reason := obstacle(model.metadata.spec):
        raise UserError(
            f"This {model.metadata.recipe} model cannot be exported to diffusers: {reason}.\n"
            f"To use it elsewhere, install t2i-dist there: t2i_dist.load({model.name!r})"
            '.generate("a prompt") gives PIL images. A model.safetensors needs no other file of '
            "its run."
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists, and is not empty. Move it, or choose another --out.")
    hub.require_extra("Exporting to diffusers", "diffusers", "transformers")


def write(model: ModelFile, out: Path, card: str) -> None:
    """After `check`. The folder appears whole, or not at all."""
    out = out.resolve()
    draft = files.draft_of(out)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`LoraLoaderMixin` is deprecated")  # by its own use
            _pipeline(model).save_pretrained(draft)
        _forget_paths(draft)
        files.write(draft / CARD, card.encode())
        for path in draft.glob("*/*"):
            shutil.copymode(draft / CARD, path)  # safetensors makes its files private
            files.sync(path)
        if out.is_dir() and out.samefile("."):  # replacing it would strand the user's shell
            for path in list(draft.iterdir()):
                files.commit(path, out / path.name)
        else:
            files.commit(draft, out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
