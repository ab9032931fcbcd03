"""The first half of `prepare`: records become WebDataset tars, a resumable part at a time."""

import json
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypedDict

from webdataset import TarWriter

from t2i_dist import seeds
from t2i_dist.data.images import BadImage, conform, encode_png
from t2i_dist.data.readers import Record, Source
from t2i_dist.errors import UserError
from t2i_dist.runtime import files, hardware, progress
from t2i_dist.runtime.chunks import ahead, groups
from t2i_dist.text.features import MAX_CHARACTERS

PARTS = "parts"
RECORDS_A_PART = 10_000
PIXEL_BYTES_A_PART = 256 << 20
HELD_OUT_ONE_IN = 20
MOST_SKIPPED = 0.25  # more than this share points to a wrong source, and not to a few bad files
FEWEST_TO_JUDGE = 20


class Entry(NamedTuple):
    """A sample in a shard."""

    split: str
    offset: int
    length: int
    label: int | None
    captions: tuple[str, ...]


class Part(TypedDict):
    """Written last, it commits the shard that each split got from some consecutive records."""

    shards: dict[str, files.Seal]
    entries: list[Entry]
    skipped: list[tuple[str, str]]  # name and reason


def shard_name(split: str, number: int) -> str:
    return f"{split}/{number:06d}.tar"


def finished_parts(folder: Path) -> Iterator[Part]:
    for path in sorted((folder / PARTS).glob("*.json")):
        part = json.loads(path.read_bytes())
        yield Part(part, entries=[Entry(*entry) for entry in part["entries"]])  # type: ignore[misc]


def held_out(number: int) -> bool:
    """One record from each 20, at an irregular place, and one from even a set of two."""
    block, place = divmod(number, HELD_OUT_ONE_IN)
    return place == (seeds.derive("held out", block) % HELD_OUT_ONE_IN if block else 1)


def _encode(record: Record, sides: tuple[int, int], channels: int) -> bytes | str:
    """The record's PNG, or the reason to skip it."""
    if record.fault:
        return record.fault
    if any(len(caption) > MAX_CHARACTERS for caption in record.captions):
        return f"a caption is over {MAX_CHARACTERS:,} characters"
    try:
        return encode_png(conform(record.image, sides, channels))
    except BadImage as error:
        return str(error)


def _write_part(
    folder: Path, number: int, items: Iterable[tuple[int, Record, bytes | str]], source: Source
) -> Part:
    part = Part(shards={}, entries=[], skipped=[])
    writers: dict[str, TarWriter] = {}
    with ExitStack() as stack:
        for place, record, png in items:
            if isinstance(png, str):
                part["skipped"].append((record.name, png))
                continue
            split = record.split or ("test" if held_out(place) else "train")
            if split not in writers:
                (folder / split).mkdir(exist_ok=True)
                file = stack.enter_context((folder / shard_name(split, number)).open("wb"))
                writers[split] = stack.enter_context(
                    TarWriter(file, "", "", encoder=False, format=tarfile.USTAR_FORMAT, mtime=0)
                )
            writer, key = writers[split], {"__key__": f"{place:09d}"}
            offset = writer.tarstream.offset + tarfile.BLOCKSIZE  # past the image's header
            writer.write({**key, "png": png})
            caption = record.captions[0] if record.captions else source.classes[record.label or 0]
            label = {} if record.label is None else {"cls": b"%d" % record.label}
            writer.write({**key, "txt": caption.encode(), **label})
            part["entries"].append(Entry(split, offset, len(png), record.label, record.captions))
    for split in sorted(writers):
        name = shard_name(split, number)
        files.sync(folder / name)
        part["shards"][name] = files.seal(folder / name)
    return part


def write_shards(source: Source, folder: Path, sides: tuple[int, int], channels: int) -> None:
    """Carries on after the parts that `folder` already holds."""
    sizes = [(len(part["entries"]), len(part["skipped"])) for part in finished_parts(folder)]
    number, done, skipped = len(sizes), sum(map(sum, sizes)), sum(bad for _, bad in sizes)
    per_part = min(RECORDS_A_PART, PIXEL_BYTES_A_PART // (sides[0] * sides[1] * channels))

    def encode(group: list[tuple[int, Record]]) -> list[tuple[int, Record, bytes | str]]:
        return [(place, record, _encode(record, sides, channels)) for place, record in group]

    def encoded() -> Iterator[tuple[int, Record, bytes | str]]:
        records = islice(enumerate(source.records()), done, None)
        with progress.bar("Images", source.count, "images", initial=done) as bar:
            for group in ahead(encode, groups(records, 32), hardware.cores()):
                yield from group
                bar.update(len(group))

    stream = encoded()
    for first in stream:
        part = _write_part(folder, number, chain([first], islice(stream, per_part - 1)), source)
        done += len(part["entries"]) + len(part["skipped"])
        skipped += len(part["skipped"])
        # A sorted source may hold all of its bad files together, so the whole set is the measure.
        many = skipped > MOST_SKIPPED * max(source.count or done, FEWEST_TO_JUDGE)
        if part["skipped"] and (many or skipped == done):
            name, reason = part["skipped"][0]
            raise UserError(
                f"{skipped:,} of the first {done:,} samples cannot be used, such as {name}: "
                f"{reason}.\nMend or remove them, or name the right columns."
            )
        files.write_json(folder / PARTS / f"{number:06d}.json", part, indent=None)
        number += 1
