"""Pairs of an image and its caption, from Python, as a WebDataset tar that `prepare` can read."""

import io
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from t2i_dist.data.shard_writer import ShardWriter
from t2i_dist.errors import UserError
from t2i_dist.runtime import progress

type Picture = Image.Image | np.ndarray | Tensor | bytes | str | os.PathLike[str]
"""An image, its pixels, its file's bytes, or its file's path."""
type Pair = tuple[Picture, str | Sequence[str]]

PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def _from_pixels(pixels: np.ndarray) -> Image.Image:
    """uint8, or floats from 0 to 1, as [H, W] or [H, W, C]."""
    if pixels.ndim not in (2, 3) or pixels.shape[2:] > (4,) or not pixels.size:
        raise ValueError(
            "an array must be [H, W] or [H, W, C], and a tensor [H, W] or [C, H, W], "
            "with 1 to 4 channels"
        )
    if pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
        pixels = np.rint(255 * pixels).astype(np.uint8)
    if pixels.dtype != np.uint8:
        found = f"{pixels.dtype} from {pixels.min()} to {pixels.max()}"
        raise ValueError(f"pixels must be uint8, or floats from 0 to 1, and these are {found}")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _encoded(picture: object) -> bytes:
    """Without loss. Files stay as they are, and `prepare` later lists those that are damaged."""
    if isinstance(picture, bytes):
        return picture
    if isinstance(picture, str | os.PathLike):
        return Path(picture).read_bytes()
    if isinstance(picture, Tensor):
        values = (picture.float() if picture.is_floating_point() else picture).numpy(force=True)
        picture = np.moveaxis(values, 0, -1) if values.ndim == 3 else values
    if isinstance(picture, np.ndarray):
        picture = _from_pixels(picture)
    if not isinstance(picture, Image.Image):
        raise ValueError(
            "an image is a Pillow image, an array, a tensor, a path or a file's bytes, "
            f"and not {type(picture).__name__}"
        )
    buffer, kind = io.BytesIO(), "PNG" if picture.mode in PNG_MODES else "TIFF"
    ImageOps.exif_transpose(picture).save(buffer, kind, compress_level=1)
    return buffer.getvalue()


def _members(pair: object) -> dict[str, bytes]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError("each item must be (image, caption)")
    picture, said = pair
    captions = list(said) if isinstance(said, tuple | list) else [said]
    if wrong := [caption for caption in captions if not isinstance(caption, str)]:
        raise ValueError(f"a caption is text, or a list of texts, and {wrong[0]!r:.40} is not")
    # Readers tell an image's format by its content, whatever its suffix.
    return {"png": _encoded(picture), "json": json.dumps({"caption": captions}).encode()}


def _write(pairs: Iterable[Pair], path: Path) -> str:
    """Returns the tar's hash."""
    with closing(ShardWriter(path)) as writer, progress.bar("Pairs", None, "images") as bar:
        for number, pair in enumerate(pairs):
            try:
                members = _members(pair)
            except (ValueError, OSError) as error:
                raise UserError(f"Item {number:,} of the source cannot be used: {error}.") from None
            for suffix, content in members.items():
                writer.add(f"{number:09d}.{suffix}", content)
            bar.update()
        if not writer.size:
            raise UserError("The source gave no (image, caption). An iterator can be used once.")
        return writer.finish()["sha256"]


@contextmanager
def as_tar(pairs: Iterable[Pair], out: Path) -> Iterator[Path]:
    """A temporary file on the disk of `out`, which takes one pair at a time in memory.

    Its name and time follow from its content, so `prepare` knows the same pairs again.
    """
    nearest = next(filter(Path.is_dir, out.resolve().parents))
    with tempfile.TemporaryDirectory(prefix=".pairs-", dir=nearest) as folder:
        draft = Path(folder, "draft")
        path = draft.rename(draft.with_name(f"pairs-{_write(pairs, draft)[:16]}.tar"))
        os.utime(path, (0, 0))
        yield path
