"""The `prepare` command."""

from pathlib import Path
from typing import Any

import click

from t2i_dist import api
from t2i_dist.commands.options import FOLDER, PATH, parse_sides


@click.command()
@click.argument("source")
@click.option("--out", type=FOLDER, required=True, help="The folder to make.")
@click.option(
    "--size",
    type=parse_sides,
    metavar="N|WxH",
    help="In pixels.  [default: 64, or a small set's own]",
)
@click.option(
    "--fit",
    type=click.Choice(["auto", "crop", "pad", "buckets"]),
    default="auto",
    help="For images of another shape. Buckets keep several shapes, for the transformer.  "
    "[default: auto, which pads those with transparency]",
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
@click.option(
    "--text",
    default="clip",
    show_default=True,
    metavar="MODEL",
    help="The text encoder: an open_clip model or a T5, by its name on the hub or its folder.",
)
@click.option(
    "--features",
    type=click.Choice(["store", "live"]),
    default="store",
    show_default=True,
    help="With live, training encodes the captions, and they take no disk.",
)
@click.option(
    "--autoencoder",
    metavar="MODEL",
    help="Also store latents: of a diffusers AutoencoderKL, or of a run of `autoencoder`.",
)
@click.option("--in-place", is_flag=True, help="Index WebDataset tars, and copy no picture.")
@click.option("--channels", type=click.Choice([1, 3]), help="[default: 1 if all images are grey]")
@click.option("--classes", type=PATH, help="A file with a class name for each label, one a line.")
@click.option("--image-column", help="The table's column of images, if it cannot be told.")
@click.option("--caption-column", help="The table's column of captions, likewise.")
@click.option("--label-column", help="The table's column of labels, likewise.")
def prepare(source: str, out: Path, size: tuple[int, int] | None, **options: Any) -> None:
    """Turn captioned images into shards and text features.

    SOURCE is a folder, an archive or a table, or else `mnist` or `cifar10`.
    """
    from t2i_dist.runtime import world

    with world.join():
        api.prepare(source, out, size=size and size[::-1], **options)
