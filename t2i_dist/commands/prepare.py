"""The `prepare` command."""

import re
from pathlib import Path
from typing import Any

import click

from t2i_dist.commands.options import FOLDER, PATH
from t2i_dist.errors import UserError


def _sides(text: str) -> tuple[int, int]:
    """The height and the width."""
    if match := re.fullmatch(r"\s*(\d{1,9})\s*(?:[x×]\s*(\d{1,9})\s*)?", text, re.IGNORECASE):
        return int(match[2] or match[1]), int(match[1])
    raise UserError(f"--size takes a side or WIDTHxHEIGHT, such as 64 or 96x64, not {text!r}.")


@click.command()
@click.argument("source")
@click.option("--out", type=FOLDER, required=True, help="The folder to make.")
@click.option(
    "--size", type=_sides, metavar="N|WxH", help="In pixels.  [default: 64, or a small set's own]"
)
@click.option(
    "--fit",
    type=click.Choice(["auto", "crop", "pad"]),
    default="auto",
    help="For images of another shape.  [default: auto, which pads those with transparency]",
)
@click.option(
    "--background",
    default="white",
    show_default=True,
    metavar="COLOUR",
    help="Behind transparency, and for padding: a name, or #rrggbb.",
)
@click.option(
    "--test-share",
    type=float,
    help="The share of images to hold out.  [default: the source's own split, or 0.05]",
)
@click.option("--caption", help="One caption for all images. An empty one trains without text.")
@click.option(
    "--lines",
    type=click.Choice(["first", "all", "joined"]),
    help="Which lines of a caption file are captions.  [default: all; paragraphs are joined]",
)
@click.option("--text", default="clip", show_default=True, help="The text encoder.")
@click.option("--channels", type=click.Choice([1, 3]), help="[default: 1 if all images are grey]")
@click.option("--classes", type=PATH, help="A file with a class name for each label, one a line.")
@click.option("--image-column", help="The table's column of images, if it cannot be told.")
@click.option("--caption-column", help="The table's column of captions, likewise.")
@click.option("--label-column", help="The table's column of labels, likewise.")
def prepare(source: str, out: Path, **options: Any) -> None:
    """Turn captioned images into shards and text features.

    SOURCE is a folder, an archive or a table, or else `mnist` or `cifar10`.
    """
    from t2i_dist.data import prepare
    from t2i_dist.runtime import hardware

    hardware.tune()
    prepare.prepare(source, out, prepare.Options(**options))
