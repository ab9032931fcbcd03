"""A source's pictures, decoded and brought to the frame: by threads, and by several ranks.

Each rank leaves its share in scratch files, which rank 0 then reads in the source's order. So the
set is the same on any number of ranks.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from t2i_dist.data import prepared
from t2i_dist.data.decoding import BadImage
from t2i_dist.data.images import MOST_UNCOMPRESSED, Frame, conform, encode_png
from t2i_dist.data.readers import Record, Source
from t2i_dist.runtime import files, hardware, progress
from t2i_dist.runtime.chunks import ahead
from t2i_dist.runtime.world import World

RECORDS_A_TASK, BYTES_A_TASK = 32, 8 << 20
RECORDS_A_FILE = 256
VANISHES = "it vanishes on the background; choose another colour with --background"


class Item(NamedTuple):
    """What became of a record. It has a `fault`, or else the rest."""

    name: str
    fault: str | None
    captions: tuple[str, ...] = ()
    label: int | None = None
    split: str | None = None
    from_folder: bool = False
    digest: str = ""  # of the picture's content
    stored: str = ""  # a hash of its pixels in the frame
    is_padded: bool = False
    bucket: int = 0
    place: tuple[int, int, int] | None = None  # in place: the tar's number, the offset, the length
    content: bytes = b""  # a PNG, or in place the picture's `prepared.token`


def _item(record: Record, frame: Frame, in_place: bool) -> Item:
    if record.fault:
        return Item(record.name, record.fault)
    try:
        image = conform(record.image, frame)
    except BadImage as error:
        return Item(record.name, str(error))
    if image.vanishes:
        return Item(record.name, VANISHES)
    if in_place:
        assert record.place and isinstance(record.image, bytes)
        place, content = (*record.place, len(record.image)), prepared.token(record.image)
    else:
        place, content = None, encode_png(image.pixels)
    stored = hashlib.sha256(image.pixels.data if in_place else content).hexdigest()[:24]
    said = record.captions, record.label, record.split, record.from_folder
    seen = image.digest.hex(), stored, image.is_padded, frame.buckets.index(image.pixels.shape[:2])
    return Item(record.name, None, *said, *seen, place, content)


def _tasks(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Groups for the worker threads, which are cut short if their images' bytes are large."""
    task, size = [], 0
    for record in records:
        task.append(record)
        size += len(image) if isinstance(image := record.image, bytes) else 0
        if len(task) == RECORDS_A_TASK or size > BYTES_A_TASK:
            yield task
            task, size = [], 0
    yield task


def conformed(
    records: Iterable[Record], frame: Frame, in_place: bool, cores: int
) -> Iterator[Item]:
    def work(task: list[Record]) -> list[Item]:
        return [_item(record, frame, in_place) for record in task]

    tasks = _tasks(records)
    first = next(tasks)
    tasks = chain([first], tasks)
    if all(isinstance(r.image, np.ndarray) and r.image.size <= MOST_UNCOMPRESSED for r in first):
        return chain.from_iterable(map(work, tasks))  # threads would only fight over the GIL
    return chain.from_iterable(ahead(work, tasks, cores))


def share_out(source: Source, frame: Frame, in_place: bool, scratch: Path, world: World) -> None:
    """A collective, which carries on from the files that `scratch` holds.

    With enough pieces, each rank reads only its own. Otherwise it passes over the others' records.
    """
    pieces, cores = range(source.pieces or 1), hardware.own_cores()
    by_piece = len(pieces) >= 4 * world.size or len(pieces) % world.size == 0
    total = source.count and source.count // world.size
    with world.together(), progress.bar("Images", total, "images", show=world.leads) as bar:
        turns = count()
        for piece in pieces[world.rank :: world.size] if by_piece else pieces:
            stream = source.piece(piece)
            for number, first in enumerate(stream):
                records = chain([first], islice(stream, RECORDS_A_FILE - 1))
                path = scratch / f"{piece:09d}-{number:09d}.items"
                if (by_piece or next(turns) % world.size == world.rank) and not path.exists():
                    items = list(conformed(records, frame, in_place, cores))
                    header = json.dumps([(*item[:-1], len(item.content)) for item in items])
                    contents = (item.content for item in items)
                    files.write(path, b"".join([header.encode(), b"\n", *contents]))
                    bar.update(len(items))
                for _ in records:
                    pass


def collected(scratch: Path) -> Iterator[Item]:
    for path in sorted(scratch.glob("*.items")):
        with path.open("rb") as file:
            for *fields, length in json.loads(file.readline()):
                yield Item._make([*fields, file.read(length)])
