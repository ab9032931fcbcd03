"""The `sample` command's folder: images, their prompts, and a grid."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from t2i_dist.config import Sampling
from t2i_dist.data.images import encode_png
from t2i_dist.data.readers.files import read_text
from t2i_dist.errors import UserError
from t2i_dist.inference.pipeline import MAX_IMAGES, Pipeline
from t2i_dist.runtime import files, hardware, pictures, progress
from t2i_dist.runtime.chunks import ahead, groups

GRID_ROWS, GRID_COLUMNS = 40, 16
SAVED_TOGETHER = 32
MARK = ".samples"  # tells our own output, which may be replaced, from a user's set in that layout


def read_prompts(path: Path) -> list[str]:
    lines = read_text(path).split("\n")
    if not (prompts := [line.strip() for line in lines if line.strip()]):
        raise UserError(f"{path} holds no prompt. Write one a line.")
    return prompts


def _earlier_images(out: Path) -> list[Path]:
    """What an earlier `sample` left in `out`. Anyone else's files under our names are an error."""
    if (out / MARK).is_file():
        return [out / name for name in (out / MARK).read_text().split()]
    for name in ("images", "metadata.jsonl", "grid.png"):
        if (out / name).exists():
            raise UserError(f"{out / name} was not written by `sample`. Choose another --out.")
    return []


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
    earlier = _earlier_images(out)
    listed = [prompt for prompt in prompts for _ in range(count)]
    names = [f"images/{number:06d}.png" for number in range(len(listed))]
    shown: list[list[np.ndarray]] = [[] for _ in prompts[:GRID_ROWS]]
    draft = files.draft_of(out / "images")

    def save(group: list[tuple[int, np.ndarray]]) -> int:
        (draft / "images").mkdir(parents=True, exist_ok=True)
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

    try:
        with progress.bar("Sampling", len(listed), "images") as bar:
            for saved in ahead(save, groups(drawn(), SAVED_TOGETHER), hardware.cores()):
                bar.update(saved)
        for path in earlier:
            if path.parent == out / "images":
                path.unlink(missing_ok=True)
        files.write(out / MARK, "\n".join(names).encode())
        (out / "images").mkdir(exist_ok=True)
        for name in names:
            (draft / name).replace(out / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    lines = (
        json.dumps({"file_name": n, "text": t}) + "\n" for n, t in zip(names, listed, strict=True)
    )
    files.write(out / "metadata.jsonl", "".join(lines).encode())
    files.write(
        out / "grid.png", pictures.png(pictures.grid(list(zip(prompts, shown, strict=False))))
    )
    return out / "grid.png"
