"""The `export` command."""

from pathlib import Path

import click

from t2i_dist import api
from t2i_dist.commands.options import FOLDER, PATH


@click.command()
@click.argument("run", type=PATH)
@click.option(
    "--format", type=click.Choice(["diffusers"]), default="diffusers", show_default=True,
    expose_value=False,
)  # fmt: skip
@click.option("--out", type=FOLDER, required=True, help="A new or empty folder.")
def export(run: Path, out: Path) -> None:
    """Write a transformer as a Hugging Face diffusers pipeline, with a model card.

    RUN is a run's folder, its model file, or a checkpoint. It needs a T5 text encoder and a
    diffusers autoencoder.
    """
    api.export(run, out)
