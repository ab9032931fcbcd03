"""MNIST's format: a file of images and a file of labels for each split, gzipped or not."""

import contextlib
import gzip
import io
import math
import re
import struct
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

import numpy as np

from t2i_dist.data.readers.archives import check_limits
from t2i_dist.data.readers.files import File, incomplete, read_start, reading, size_of
from t2i_dist.data.readers.labels import Labels
from t2i_dist.data.readers.listing import Listing
from t2i_dist.data.readers.source import Options, Record, Source
from t2i_dist.data.readers.splits import default_split, file_split, settle
from t2i_dist.errors import UserError

LAYOUT = "IDX files"
BYTES_A_READ = 1 << 20
NAME = re.compile(r"(.*)(images[-._]idx3|labels[-._]idx1)[-._]ubyte(\.gz)?", re.IGNORECASE)


def read(listing: Listing, options: Options) -> Source | None:
    if not any(map(NAME.fullmatch, listing.names)):
        return None
    options.refuse_columns(LAYOUT)
    pairs = _pairs(listing)
    numbers = {}
    for images, labels in pairs.items():
        with _open(listing.file(labels), 1) as (stream, _):
            numbers[images] = stream.read()
        with _open(listing.file(images), 3) as (_, (count, *_)):
            if count != len(numbers[images]):
                raise UserError(
                    f"{listing.file(images)} has {count} images, but {labels} has "
                    f"{len(numbers[images])} labels. Use the two files of one set."
                )
    classes = Labels.numbered(set(b"".join(numbers.values())), options.classes)
    default = default_split(map(file_split, pairs))

    def records() -> Iterator[Record]:
        for name, labels in numbers.items():
            split = settle(file_split(name), default)
            with _open(listing.file(name), 3) as (stream, (_, height, width)):
                at_once = max(1, BYTES_A_READ // (height * width))
                blocks = iter(partial(stream.read, at_once * height * width), b"")
                arrays = (np.frombuffer(b, np.uint8).reshape(-1, height, width) for b in blocks)
                for index, image in enumerate(chain.from_iterable(arrays)):
                    yield Record(f"{name}:{index}", image, (), labels[index], split)

    total = sum(map(len, numbers.values()))
    return Source(LAYOUT, classes, total, listing, [*pairs, *pairs.values()], records)


def _pairs(listing: Listing) -> dict[str, str]:
    """The label file of each image file. torchvision keeps gzipped copies, which sort last."""
    names = sorted(p.name for p in listing.root.iterdir()) if listing.single else listing.names
    matches = list(filter(None, map(NAME.fullmatch, names)))
    depth = min(match[0].count("/") for match in matches)
    sets: dict[str, dict[str, str]] = {}
    for match in matches:
        if match[0].count("/") == depth:
            sets.setdefault(match[1], {}).setdefault(match[2][:6].lower(), match[0])
    if listing.single:
        sets = {m[1]: sets[m[1]] for m in matches if m[0] == listing.names[0]}
    for prefix, files in sets.items():
        for kind in {"images", "labels"} - files.keys():
            raise UserError(
                f"{listing.file(next(iter(files.values())))} lacks its {kind}. "
                f"Put the file {prefix}{kind}-idx{3 if kind == 'images' else 1}-ubyte beside it."
            )
    pairs = {files["images"]: files["labels"] for files in sets.values()}
    if len(set(map(file_split, pairs))) < len(pairs):
        raise UserError(
            f"{listing.root} holds several IDX sets: {', '.join(pairs)}. Give the folder of one."
        )
    return pairs


@contextlib.contextmanager
def _open(
    path: File, dimensions: int
) -> Iterator[tuple[gzip.GzipFile | IO[bytes], tuple[int, ...]]]:
    """The stream at its first value, and the array's shape, once the length is found right."""
    with reading(path, struct.error), path.open("rb") as file:
        # Browsers unpack a download without renaming it, so the suffix does not tell.
        stream = gzip.GzipFile(fileobj=file) if read_start(path, 2) == b"\x1f\x8b" else file
        magic, *shape = struct.unpack(f">{1 + dimensions}I", stream.read(4 + 4 * dimensions))
        if magic != 0x800 + dimensions:
            raise UserError(f"{path} is not an IDX file of bytes. Download it again.")
        check_limits(path, size_of(path), math.prod(shape), 1)
        start = stream.tell()
        if stream.seek(0, io.SEEK_END) != start + math.prod(shape) or not all(shape[1:]):
            raise incomplete(path)
        stream.seek(start)
        yield stream, tuple(shape)
