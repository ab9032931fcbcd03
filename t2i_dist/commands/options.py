"""Argument types and options that several commands share."""

import re
from pathlib import Path

import click

from t2i_dist.errors import UserError

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)
FOLDER = click.Path(path_type=Path, file_okay=False)
COUNT = click.IntRange(1)

recipe_option = click.option(
    "--config", "recipe", default="diffusion", show_default=True, metavar="NAME|FILE",
    help="A recipe's name, or a YAML file.",
)  # fmt: skip
overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")


def parse_sides(text: str) -> tuple[int, int]:
    """The height and the width."""
    if match := re.fullmatch(r"\s*(\d{1,9})\s*(?:[x×]\s*(\d{1,9})\s*)?", text, re.IGNORECASE):
        return int(match[2] or match[1]), int(match[1])
    raise UserError(f"--size takes a side or WIDTHxHEIGHT, such as 64 or 96x64, not {text!r}.")
