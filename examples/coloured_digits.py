"""Bring your own data: a folder of coloured digits with captions such as "a red seven on blue".

    python examples/coloured_digits.py make digits-source [--size 64]
    python examples/coloured_digits.py check runs/coloured

Each digit is never shown in one of the six colours. `check` asks a trained model for just those
pairs, and counts how often it gets them right.
"""

import json
import random
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image, ImageOps

import t2i_dist
from t2i_dist.data.phrasings import DIGIT_WORDS
from t2i_dist.data.prepare import MNIST
from t2i_dist.data.prepared import Prepared
from t2i_dist.data.readers import open_source
from t2i_dist.evaluation.passes import trained_classifier
from t2i_dist.runtime.world import World

COLOURS = {
    "red": (230, 30, 30),
    "green": (30, 170, 50),
    "blue": (30, 60, 230),
    "yellow": (245, 225, 40),
    "white": (255, 255, 255),
    "black": (0, 0, 0),
}
NAMES = list(COLOURS)


def left_out(digit: int) -> str:
    return NAMES[digit % len(NAMES)]


def caption(ink: str, digit: int, paper: str) -> str:
    return f"a {ink} {DIGIT_WORDS[digit]} on {paper}"


@click.group(help=__doc__)
def commands() -> None: ...


@commands.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--size", default=28)
@click.option("--count", default=40_000)
def make(folder: Path, size: int, count: int) -> None:
    """Write images/*.png and metadata.jsonl."""
    (folder / "images").mkdir(parents=True)
    choose = random.Random(0).choice
    records = (record for record in open_source(MNIST).records() if record.split == "train")
    with (folder / "metadata.jsonl").open("w") as table:
        for number, record in zip(range(count), records, strict=False):
            ink = choose([name for name in NAMES if name != left_out(record.label)])
            paper = choose([name for name in NAMES if name != ink])
            strokes = Image.fromarray(record.image).resize((size, size), Image.Resampling.BICUBIC)
            image = Image.new("RGB", strokes.size, COLOURS[paper])
            image.paste(COLOURS[ink], mask=strokes)
            name = f"images/{number:05d}.png"
            image.save(folder / name, compress_level=1)
            print(
                json.dumps({"file_name": name, "text": caption(ink, record.label, paper)}),
                file=table,
            )


def read(image: Image.Image) -> tuple[str, str, np.ndarray]:
    """The ink and paper that an image seems to have, and its strokes as MNIST has them."""
    pixels, palette = np.asarray(image, float), np.array(list(COLOURS.values()))
    paper = np.median(pixels.reshape(-1, 3), 0)
    distance = np.linalg.norm(pixels - paper, axis=2)
    ink = pixels[distance >= np.quantile(distance, 0.97)].mean(0)
    share = (pixels - paper) @ (ink - paper) / max(1, np.square(ink - paper).sum())
    strokes = ImageOps.fit(Image.fromarray((share.clip(0, 1) * 255).astype(np.uint8)), (28, 28))
    names = (NAMES[np.linalg.norm(palette - colour, axis=1).argmin()] for colour in (ink, paper))
    return *names, np.asarray(strokes)


@commands.command()
@click.argument("run")
@click.option(
    "--mnist", default="data/mnist", help="Prepared MNIST, whose classifier reads digits."
)
@click.option("--guidance", type=float)
def check(run: str, mnist: str, guidance: float | None) -> None:
    """Score 1,000 images of the pairs that were left out."""
    asked = [
        (left_out(d), d, paper) for d in range(10) for paper in NAMES if paper != left_out(d)
    ] * 20
    inks, papers, strokes = zip(
        *map(read, t2i_dist.load(run).generate([caption(*a) for a in asked], guidance=guidance)),
        strict=True,
    )
    classifier = trained_classifier(Prepared(Path(mnist)), World(torch.device("cpu")))
    digits = classifier(torch.from_numpy(np.stack(strokes))[..., None])[1].argmax(1).tolist()
    right = np.array(asked) == np.array([inks, digits, papers]).T
    for name, hits in zip(("ink", "digit", "paper"), right.T, strict=True):
        print(f"{name}: {hits.mean():.1%}")
    print(f"ink and digit: {right[:, :2].all(1).mean():.1%}")


if __name__ == "__main__":
    commands()
