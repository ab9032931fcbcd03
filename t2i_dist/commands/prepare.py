"""The `prepare` command."""

from pathlib import Path
from typing import Any

import click

from t2i_dist.commands.options import FOLDER, PATH


def _sides(text: str) -> tuple[int, int]:
    """The height and the width."""
    width, _, height = text.lower().replace("×", "x").partition("x")
    return int(height or width), int(width)


@click.command()
@click.argument("source")
@click.option("--out", type=FOLDER, required=True, help="The folder to make.")
@click.option(
    "--size", type=_sides, metavar="N|WxH", help="In pixels.  [default: 64, or a small set's own]"
)
@click.option("--text", default="clip", show_default=True, help="The text encoder.")
@click.option("--channels", type=click.Choice([1, 3]), help="[default: 1 if all images are grey]")
@click.option("--classes", type=PATH, help="A file with a class name for each label, one a line.")
@click.option("--image-column", help="The table's column of images, if it cannot be told.")
@click.option("--caption-column", help="The table's column of captions, likewise.")
@click.option("--label-column", help="The table's column of labels, likewise.")
def prepare(source: str, out: Path, **options: Any) -> None:
    """Turn captioned images into shards and text features. SOURCE is a path, or `mnist`."""
    from t2i_dist.data import prepare
    from t2i_dist.runtime import hardware

    hardware.tune()
    prepare.prepare(source, out, prepare.Options(**options))
