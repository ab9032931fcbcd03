"""The `recipes` command's text: the shipped recipes, and a recipe's settings and meanings."""

import textwrap
from collections.abc import Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple

import torch

from t2i_dist.config import Config, flatten
from t2i_dist.data.shape import Shape
from t2i_dist.methods import METHODS
from t2i_dist.methods.base import Method
from t2i_dist.runs import recipes
from t2i_dist.runs.meanings import meanings
from t2i_dist.runs.model_file import ModelSpec

WIDEST_VALUE = 16  # characters; a longer one moves only its own line


class Sizing(NamedTuple):
    """What a recipe is meant for."""

    hardware: str
    shape: Shape
    images: str


DIGITS = Shape(28, 28, 1, tuple("0123456789"), captioned=False), "28×28 grey"
COLOUR = Shape(64, 64, 3), "64×64 colour"
LAPTOP = Sizing("2 CPU cores", *DIGITS)
SIZINGS = {
    "autoencoder": LAPTOP,
    "dcgan": LAPTOP,
    "dcgan-64": Sizing("1 GPU or more", *COLOUR),
    "dcgan-a100": Sizing("8 GPUs", *DIGITS),
    "diffusion": LAPTOP,
    "diffusion-64": Sizing("1 GPU or more", *COLOUR),
    "diffusion-a100": Sizing("8 GPUs", *DIGITS),
    "distill": LAPTOP,
    "guide": LAPTOP,
    "latent-diffusion": LAPTOP,
    "paper-dcgan": Sizing("1 GPU", *DIGITS),
    "paper-dcgan-noisy": Sizing("1 GPU", *DIGITS),
    "paper-diffusion": Sizing("1 GPU", *DIGITS),
    "transformer": Sizing("a CPU or 1 GPU", Shape(16, 16, 4), "16×16 latents"),
    "transformer-256": Sizing("8 GPUs or more", Shape(32, 32, 4), "32×32 latents"),
}
USUAL_TEACHERS = {"flow": "diffusion", "autoencoder": "autoencoder"}  # recipes, by their method


def trained_weights(method: Method) -> int:
    networks = (method.get_submodule(name) for name in {phase.network for phase in method.phases})
    return sum(weight.numel() for network in networks for weight in network.parameters())


def _spec(config: Config, shape: Shape) -> ModelSpec:
    teacher = None
    if teachers := METHODS[config.method].teachers:
        teacher = _spec(recipes.as_written(USUAL_TEACHERS[teachers[0]]), shape)
    return ModelSpec(
        method=config.method, model=config.model, shape=shape, sample=config.sample, teacher=teacher
    )


def _purpose(path: Path) -> str:
    """The comment that the file starts with."""
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    return " ".join(line.lstrip("# ") for line in takewhile(lambda t: t.startswith("#"), lines))


def _table(rows: Sequence[Sequence[str]], widths: Sequence[int], columns: int) -> str:
    """The cells have these `widths`, but for the last, which is wrapped."""
    lines = []
    for *cells, last in rows:
        start = "".join(f"{cell:{width}}  " for cell, width in zip(cells, widths, strict=True))
        indent = " " * (sum(widths) + 2 * len(widths))
        room = max(columns, len(indent) + 40)
        text = textwrap.fill(last, room, initial_indent=start, subsequent_indent=indent)
        lines.append(text or start.rstrip())
    return "\n".join(lines)


def overview(columns: int) -> str:
    rows = [("Recipe", "Weights", "On images of", "Hardware", "Purpose")]
    for name, path in recipes.shipped_in(recipes.RECIPES).items():
        sizing = SIZINGS.get(name, Sizing("", *DIGITS))
        with torch.device("meta"):
            weights = trained_weights(_spec(recipes.as_written(name), sizing.shape).build())
        rows.append(
            (name, f"{weights / 1e6:5.1f} M", sizing.images, sizing.hardware, _purpose(path))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    return (
        f"{_table(rows, widths, columns)}\n\n"
        "A recipe takes its image size from the set. `t2i-dist recipes NAME` shows its settings."
    )


def _written(value: object) -> str:
    """As a command line takes it."""
    if isinstance(value, list):
        return ",".join(map(_written, value))
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def settings(name: str, columns: int) -> str:
    """Of a shipped recipe, or of the user's file."""
    config = recipes.as_written(name)
    model = METHODS[config.method].parse_settings(config.model)
    known = meanings(Config) | meanings(type(model), "model.")
    values = flatten(config.model_dump(mode="json"))
    rows = [(key, _written(value) or "-", known[key]) for key, value in values.items()]
    widths = max(map(len, values)), WIDEST_VALUE
    sections = groupby(rows, lambda row: row[0].rpartition(".")[0])
    parts = [_purpose(recipes.find(name, recipes.RECIPES, "recipe"))]
    parts += [_table(list(section), widths, columns) for _, section in sections]
    fitted = " Some of these follow the set." * recipes.follows_data(config)
    parts.append(
        f"Change one with `t2i-dist train KEY=VALUE`.{fitted} "
        "With --dry-run, `train` shows the values that it would use."
    )
    return "\n\n".join(filter(None, parts))
