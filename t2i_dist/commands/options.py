"""Argument types and options that several commands share."""

from pathlib import Path

import click

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)
FOLDER = click.Path(path_type=Path, file_okay=False)
COUNT = click.IntRange(1)

recipe_option = click.option(
    "--config", "recipe", default="diffusion", show_default=True, metavar="NAME|FILE",
    help="A recipe's name, or a YAML file.",
)  # fmt: skip
overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
