"""The `sample` command's folder: images, their prompts, and a grid."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from t2i_dist.config import Sampling
from t2i_dist.data.images import encode_png
from t2i_dist.data.readers.files import read_text
from t2i_dist.errors import UserError
from t2i_dist.inference.output_folder import CAPTIONS, GRID, IMAGES, replacing
from t2i_dist.inference.pipeline import MAX_IMAGES, Pipeline
from t2i_dist.runtime import hardware, pictures, progress
from t2i_dist.runtime.chunks import ahead, groups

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
) -> Path:
    """Replaces an earlier call's samples, once the new ones are all made. Returns the grid."""
    if len(prompts) * count > MAX_IMAGES:
        raise UserError(f"At most {MAX_IMAGES:,} images are made at once. Lower --count.")
    listed = [prompt for prompt in prompts for _ in range(count)]
    names = [f"{IMAGES}/{number:06d}.png" for number in range(len(listed))]
    shown: list[list[np.ndarray]] = [[] for _ in prompts[:GRID_ROWS]]

    def save(group: list[tuple[int, np.ndarray]]) -> int:
        for number, pixels in group:
            (draft / names[number]).write_bytes(encode_png(pixels))
        return len(group)

    def drawn() -> Iterator[tuple[int, np.ndarray]]:
        batches = pipeline.stream(listed, seed, sampling, negative)
        for number, pixels in enumerate(image.copy() for batch in batches for image in batch):
            row, column = divmod(number, count)
            if row < GRID_ROWS and column < GRID_COLUMNS:
                shown[row].append(pixels)
            yield number, pixels

    with replacing(out, [*names, CAPTIONS, GRID]) as draft:
        with progress.bar("Sampling", len(listed), "images") as bar:
            for saved in ahead(save, groups(drawn(), SAVED_TOGETHER), hardware.cores()):
                bar.update(saved)
        rows = ({"file_name": n, "text": t} for n, t in zip(names, listed, strict=True))
        (draft / CAPTIONS).write_text("".join(json.dumps(row) + "\n" for row in rows))
        grid = pictures.grid(list(zip(prompts, shown, strict=False)))
        (draft / GRID).write_bytes(pictures.png(grid))
    return out / GRID
