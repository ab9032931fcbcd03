"""NumPy's .npz and .npy files: an array of images, and one of labels or captions.

Only arrays of numbers and of text are read. An array of objects is a pickle, and is never loaded.
"""

import contextlib
import math
import re
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from t2i_dist.data.readers import archives
from t2i_dist.data.readers.columns import as_text
from t2i_dist.data.readers.files import (
    File,
    base_name,
    folder_of,
    incomplete,
    reading,
    size_of,
    stem,
)
from t2i_dist.data.readers.labels import Labels
from t2i_dist.data.readers.listing import Listing
from t2i_dist.data.readers.source import Mismatch, Options, Record, Source, record
from t2i_dist.data.readers.splits import default_split, file_split, settle
from t2i_dist.errors import UserError

LAYOUT = "NumPy arrays"
CAPTIONS = re.compile(r"caption|text|prompt|description", re.IGNORECASE)
LABELS = re.compile(r"label|class|target|(?<![a-z])y(?![a-z])|arr_1", re.IGNORECASE)
BLOCK_BYTES = 1 << 22
CHANNELS = (1, 3, 4)


@contextlib.contextmanager
def _open(file: File) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
    """The stream at its first value, the shape, whether the order is Fortran's, and the type."""
    damage = (ValueError, TypeError, SyntaxError, tokenize.TokenError)
    with reading(file, *damage), file.open("rb") as stream:
        is_first = npy.read_magic(stream) == (1, 0)
        with warnings.catch_warnings(action="ignore"):
            header = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(stream)
        yield stream, *header


@dataclass(frozen=True)
class _Array:
    name: str  # such as `set.npz/x_train.npy`
    file: File
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, name: str, file: File) -> "_Array":
        with _open(file) as (stream, shape, _, dtype):
            size = stream.tell() + math.prod(shape) * dtype.itemsize
            if min(shape, default=0) < 0 or (not dtype.hasobject and size_of(file) != size):
                raise incomplete(file)
        return cls(name, file, shape, dtype)

    @property
    def key(self) -> str:
        return stem(base_name(self.name))

    @property
    def split(self) -> str | None:
        return file_split(self.name) or file_split(folder_of(self.name))

    @property
    def holds_images(self) -> bool:
        shape = self.shape
        fits = len(shape) == 3 or (len(shape) == 4 and bool({shape[1], shape[3]} & set(CHANNELS)))
        return fits and all(shape) and self.dtype.kind in "uifb"

    def blocks(self) -> Iterator[np.ndarray]:
        if self.dtype.kind not in "uifbUS":
            raise UserError(
                f"{self.file} holds Python objects, which could run code as they load. "
                "Save it as numbers, or as text: `np.array(captions, dtype=str)`."
            )
        with _open(self.file) as (stream, shape, is_fortran, dtype):
            if is_fortran:
                yield np.frombuffer(stream.read(), dtype).reshape(shape, order="F")
                return
            row = math.prod(shape[1:]) * dtype.itemsize
            while block := stream.read(row * max(1, BLOCK_BYTES // max(1, row))):
                yield np.frombuffer(block, dtype).reshape(-1, *shape[1:])


def _range(images: list[_Array]) -> tuple[float, float]:
    """The values that stand for black and white."""
    kinds = {(array.dtype.kind, array.dtype.itemsize) for array in images}
    if kinds == {("u", 1)}:
        return 0, 255
    ends = [(block.min(), block.max()) for array in images for block in array.blocks()]
    low, high = float(np.min(ends)), float(np.max(ends))
    ranges = [(0, 1), (-1, 1), (0, 255), *([(0, 65535)] if kinds == {("u", 2)} else [])]
    for black, white in ranges:
        if black <= low and high <= white:
            return black, white
    raise UserError(
        f"{images[0].file} has values from {low:.3g} to {high:.3g}, so black and white are "
        "unknown. Save it as uint8."
    )


def _pixels(array: _Array, black: float, white: float) -> Iterator[np.ndarray]:
    for block in array.blocks():
        if block.dtype != np.uint8:
            block = np.rint((block.astype(np.float32) - black) * (255 / (white - black)))
        if block.ndim == 4 and block.shape[3] not in CHANNELS:
            block = block.transpose(0, 2, 3, 1)
        if block.ndim == 4 and block.shape[3] == 1:
            block = block[..., 0]
        yield from np.ascontiguousarray(block, np.uint8)


def _cells(array: _Array) -> list[list[str]]:
    """Each row as texts. One-hot rows give the number of their class."""

    def text(value: Any) -> str:
        value = value.decode() if isinstance(value, bytes) else value
        return as_text(int(value) if isinstance(value, float) and value % 1 == 0 else value) or ""

    rows: list[list[str]] = []
    for block in array.blocks():
        block = block.reshape(len(block), -1)
        if block.shape[1] > 1 and block.dtype.kind not in "US":
            if ((block != 0).sum(1) != 1).any():
                raise UserError(f"{array.file} has several numbers an image. Save one label each.")
            block = block.argmax(1)[:, None]
        with reading(array.file, ValueError, SystemError):  # text that is not Unicode
            rows += [list(map(text, row)) for row in block.tolist()]
    return rows or [[""]] * array.shape[0]


def _arrays(listing: Listing, names: list[str]) -> Iterator[_Array]:
    for name in names:
        if name.lower().endswith(".npy"):
            yield _Array.of(name, listing.file(name))
            continue
        for member in archives.members(listing.seekable(name), ".zip", listing.scratch):
            if member.name.endswith(".npy"):
                yield _Array.of(f"{name}/{member.name}", member)


def _partner(
    images: _Array, arrays: list[_Array], role: str, flag: str | None, pattern: re.Pattern[str]
) -> _Array | None:
    """The array of the same file or folder, and the same split, that has this role."""
    found = [
        array
        for array in arrays
        if (folder_of(array.name), array.split) == (folder_of(images.name), images.split)
        and len(array.shape) in (1, 2)
        and (pattern.search(array.key) if flag is None else flag and flag in array.key)
    ]
    fitting = [array for array in found if array.shape[0] == images.shape[0]]
    fitting = [array for array in fitting if array.key == flag] or fitting
    if len(fitting) > 1:
        keys = ", ".join(array.key for array in fitting)
        raise UserError(f"{images.file} has several {role} arrays: {keys}. Use --{role}-column.")
    if found and not fitting:
        raise UserError(
            f"{images.file} has {images.shape[0]:,} images, but {found[0].key} has "
            f"{found[0].shape[0]:,} rows. Save one for each image."
        )
    return fitting[0] if fitting else None


def read(listing: Listing, options: Options) -> Source | None:
    names = listing.named(".npz", ".npy")
    # Other trainers cache each image's latents beside it.
    stems = set(map(stem, listing.images)) if names else ()
    names = [name for name in names if re.sub(r"_\d+x\d+\w*$", "", stem(name)) not in stems]
    if not names:
        return None
    arrays, flag = list(_arrays(listing, names)), options.image_column
    sets = [a for a in arrays if a.holds_images and (flag is None or flag in a.key)]
    listed = "Its arrays are: " + ", ".join(f"{a.key} {a.shape} {a.dtype}" for a in arrays[:12])
    where = listing.file(names[0])
    if not sets:
        raise Mismatch(f"{where} has no array of images, [N, H, W] or [N, H, W, C].\n{listed}.")
    if len({(folder_of(array.name), array.split) for array in sets}) < len(sets):
        raise Mismatch(f"{where} has several arrays of images. Use --image-column.\n{listed}.")
    captions: dict[str, list[list[str]]] = {}
    labelled: dict[str, list[str]] = {}
    for images in sets if options.needs_text else ():
        texts = _partner(images, arrays, "caption", options.caption_column, CAPTIONS)
        numbers = _partner(images, arrays, "label", options.label_column, LABELS)
        absent = (not texts and options.caption_column) or (not numbers and options.label_column)
        if absent or not (texts or numbers):
            what = f"column {absent!r}" if absent else "captions or labels"
            raise Mismatch(
                f"{images.file} has no {what} beside it. {listed}.\nName one with "
                "--caption-column or --label-column, or give all images one text with --caption."
            )
        captions[images.name] = _cells(texts) if texts else []
        labelled[images.name] = [row[0] for row in _cells(numbers)] if numbers else []
    labels = Labels(chain.from_iterable(labelled.values()), options.classes)
    default, ends = default_split(array.split for array in sets), _range(sets)

    def records() -> Iterator[Record]:
        for array in sets:
            rows = zip(
                _pixels(array, *ends),
                captions.get(array.name) or repeat([]),
                labelled.get(array.name) or repeat(""),
                strict=False,
            )
            split = settle(array.split, default)
            for index, (image, texts, label) in enumerate(rows):
                yield record(f"{array.name}:{index}", image, texts, labels.index(label), split)

    count = sum(array.shape[0] for array in sets)
    return Source(LAYOUT, labels.names, count, listing, names, records)
