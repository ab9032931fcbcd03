"""The `sample` command's folder: images, their prompts, and a grid."""

import json
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from t2i_dist.config import Sampling
from t2i_dist.data.images import encode_png
from t2i_dist.data.readers.files import read_text
from t2i_dist.errors import UserError
from t2i_dist.inference.output_folder import CAPTIONS, GRID, IMAGES, replacing
from t2i_dist.inference.pipeline import MAX_IMAGES, Pipeline
from t2i_dist.inference.walks import Walk
from t2i_dist.methods.base import Source
from t2i_dist.runtime import hardware, pictures, progress
from t2i_dist.runtime.chunks import ahead

GRID_ROWS, GRID_COLUMNS = 40, 16
SAVED_TOGETHER = 32


def read_prompts(path: Path) -> list[str]:
    lines = read_text(path).split("\n")
    if not (prompts := [line.strip() for line in lines if line.strip()]):
        raise UserError(f"{path} holds no prompt. Write one a line.")
    return prompts


def write_samples(
    pipeline: Pipeline,
    prompts: Sequence[str],
    count: int,
    seed: int,
    sampling: Sampling,
    negative: str,
    out: Path,
    source: Source | None = None,
    walk: Walk | None = None,
) -> Path:
    """Replaces an earlier call's samples, once the new ones are all made. Returns the grid.

    The grid has a row for each prompt, or for each walk.
    """
    if len(prompts) * count * (walk.frames if walk else 1) > MAX_IMAGES:
        raise UserError(f"At most {MAX_IMAGES:,} images are made at once. Lower --count.")
    listed = texts = [prompt for prompt in prompts for _ in range(count)]
    titles, across, columns = prompts[:GRID_ROWS], count, list(range(GRID_COLUMNS))
    if walk:
        texts = [text for prompt in listed for text in walk.captions(prompt)]
        titles, across = [walk.title(prompt) for prompt in listed[:GRID_ROWS]], walk.frames
        columns = np.linspace(0, across - 1, min(across, GRID_COLUMNS)).round().astype(int).tolist()
    names = [f"{IMAGES}/{number:06d}.png" for number in range(len(texts))]
    shown: list[list[np.ndarray]] = [[] for _ in titles]

    def save(group: Sequence[tuple[int, np.ndarray]]) -> int:
        for number, pixels in group:
            (draft / names[number]).write_bytes(encode_png(pixels))
        return len(group)

    def drawn() -> Iterator[tuple[int, np.ndarray]]:
        batches = pipeline.stream(listed, seed, sampling, negative, source, walk)
        for number, pixels in enumerate(image.copy() for batch in batches for image in batch):
            row, column = divmod(number, across)
            if row < GRID_ROWS and column in columns:
                shown[row].append(pixels)
            yield number, pixels

    with replacing(out, [*names, CAPTIONS, GRID]) as draft:
        with progress.bar("Sampling", len(texts), "images") as bar:
            for saved in ahead(save, batched(drawn(), SAVED_TOGETHER), hardware.cores()):
                bar.update(saved)
        rows = ({"file_name": n, "text": t} for n, t in zip(names, texts, strict=True))
        (draft / CAPTIONS).write_text("".join(json.dumps(row) + "\n" for row in rows))
        grid = pictures.grid(list(zip(titles, shown, strict=True)))
        (draft / GRID).write_bytes(pictures.png(grid))
    return out / GRID
