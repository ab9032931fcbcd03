"""The first half of `prepare`: records become WebDataset tars, a resumable part at a time."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypedDict

from t2i_dist import formats
from t2i_dist.data import prepared
from t2i_dist.data.decoding import BadImage
from t2i_dist.data.images import Frame, conform, encode_png
from t2i_dist.data.readers import Record, Source
from t2i_dist.data.readers.source import MASK
from t2i_dist.data.shard_writer import ShardWriter
from t2i_dist.errors import UserError
from t2i_dist.runtime import files, hardware, progress
from t2i_dist.runtime.chunks import ahead

PARTS = f"parts-{formats.VERSION}"  # so that no release carries on from another's
RECORDS_A_PART = 10_000
PIXEL_BYTES_A_PART = 256 << 20
RECORDS_A_TASK, BYTES_A_TASK = 32, 8 << 20
TEST_SHARE = 0.05
MOST_SKIPPED = 0.25  # more than this share points to a wrong source, and not to a few bad files
FEWEST_TO_JUDGE = 20
VANISHES = "it vanishes on the background; choose another colour with --background"


class Entry(NamedTuple):
    """A usable record. If an earlier one of its split has the same picture, it is a copy."""

    name: str
    key: str  # the split, a slash, and the hash of the picture's content
    label: int | None
    captions: tuple[str, ...]
    from_folder: bool
    is_padded: bool
    stored: str  # a hash of the PNG; empty for a copy, which has none
    offset: int = 0
    length: int = 0
    checksum: int = 0

    @property
    def split(self) -> str:
        return self.key.partition("/")[0]


class Part(TypedDict):
    """Written last, it commits the shard that each split got from some consecutive records."""

    shards: dict[str, files.Seal]
    entries: list[Entry]
    skipped: list[tuple[str, str]]  # name and reason


class _Encoded(NamedTuple):
    png: bytes
    digest: bytes
    is_padded: bool


type _Item = tuple[int, Record, _Encoded | str]
"""A record's number in the source, the record, and its PNG or the reason to skip it."""


def shard_name(split: str, number: int) -> str:
    return f"{split}/{number:06d}.tar"


def finished_parts(folder: Path) -> Iterator[Part]:
    for path in sorted((folder / PARTS).glob("*.json")):
        part = json.loads(path.read_bytes())
        yield Part(part, entries=[Entry(*entry) for entry in part["entries"]])  # type: ignore[misc]


def split_by_content(digest: bytes, test_share: float) -> str:
    """A picture stays in its split, whatever joins the set. A larger share only adds to test."""
    return "test" if int.from_bytes(digest[:6]) < test_share * 2**48 else "train"


def _encode(record: Record, frame: Frame) -> _Encoded | str:
    if record.fault:
        return record.fault
    try:
        image = conform(record.image, frame)
    except BadImage as error:
        return str(error)
    if image.vanishes:
        return VANISHES
    return _Encoded(encode_png(image.pixels), image.digest, image.is_padded)


def _tasks(records: Iterable[tuple[int, Record]]) -> Iterator[list[tuple[int, Record]]]:
    """Groups for the worker threads, which are cut short if their images' bytes are large."""
    task, size = [], 0
    for item in records:
        task.append(item)
        size += len(image) if isinstance(image := item[1].image, bytes) else 0
        if len(task) == RECORDS_A_TASK or size > BYTES_A_TASK:
            yield task
            task, size = [], 0
    yield task


class _Sharder:
    """Stores each picture once in its split, and keeps count of what it has been given."""

    def __init__(self, source: Source, folder: Path, test_share: float | None) -> None:
        self.source, self.folder, self.test_share = source, folder, test_share
        self.keys: set[str] = set()
        self.rows = dict.fromkeys(prepared.SPLITS, 0)
        self.parts = self.done = self.failed = 0
        for part in finished_parts(folder):
            for entry in part["entries"]:
                self.keys.add(entry.key)
                self.rows[entry.split] += bool(entry.stored)
            self.count(part)

    def count(self, part: Part) -> None:
        self.parts += 1
        self.done += len(part["entries"]) + len(part["skipped"])
        self.failed += sum(reason != MASK for _, reason in part["skipped"])

    def write_part(self, items: Iterable[_Item]) -> Part:
        part = Part(shards={}, entries=[], skipped=[])
        writers: dict[str, ShardWriter] = {}
        with ExitStack() as stack:
            for place, record, image in items:
                if isinstance(image, str):
                    part["skipped"].append((record.name, image))
                    continue
                split = self._split(record, image.digest)
                key = f"{split}/{image.digest.hex()}"
                said = record.name, key, record.label, record.captions, record.from_folder
                if key in self.keys:
                    part["entries"].append(Entry(*said, image.is_padded, ""))
                    continue
                if split not in writers:
                    writer = ShardWriter(self.folder / shard_name(split, self.parts))
                    writers[split] = stack.enter_context(closing(writer))
                offset = self._write_sample(writers[split], f"{place:09d}", record, image.png)
                stored = hashlib.sha256(image.png).hexdigest()[:24]
                where = offset, len(image.png), prepared.checksum(image.png, self.rows[split])
                part["entries"].append(Entry(*said, image.is_padded, stored, *where))
                self.keys.add(key)
                self.rows[split] += 1
            for split in sorted(writers):
                part["shards"][shard_name(split, self.parts)] = writers[split].finish()
        return part

    def _split(self, record: Record, digest: bytes) -> str:
        if self.test_share is None:
            return record.split or split_by_content(digest, TEST_SHARE)
        return split_by_content(digest, self.test_share)

    def _write_sample(self, writer: ShardWriter, key: str, record: Record, png: bytes) -> int:
        offset = writer.add(f"{key}.png", png)
        if record.label is not None:
            writer.add(f"{key}.cls", b"%d" % record.label)
        caption = record.captions[0] if record.captions else self.source.classes[record.label or 0]
        writer.add(f"{key}.txt", caption.encode())
        return offset


def write_shards(source: Source, folder: Path, frame: Frame, test_share: float | None) -> None:
    """Carries on after the parts that `folder` holds. `test_share` overrides a given split."""
    sharder = _Sharder(source, folder, test_share)
    pixel_bytes = frame.sides[0] * frame.sides[1] * frame.channels
    per_part = min(RECORDS_A_PART, PIXEL_BYTES_A_PART // pixel_bytes)

    def encode(task: list[tuple[int, Record]]) -> list[_Item]:
        return [(place, record, _encode(record, frame)) for place, record in task]

    def encoded(done: int) -> Iterator[_Item]:
        records = islice(enumerate(source.records()), done, None)
        with progress.bar("Images", source.count, "images", initial=done) as bar:
            for items in ahead(encode, _tasks(records), hardware.cores()):
                yield from items
                bar.update(len(items))

    stream = encoded(sharder.done)
    for first in stream:
        part = sharder.write_part(chain([first], islice(stream, per_part - 1)))
        path = folder / PARTS / f"{sharder.parts:06d}.json"
        sharder.count(part)
        done, failed = sharder.done, sharder.failed
        # A sorted source may hold all of its bad files together, so the whole set is the measure.
        many = failed > MOST_SKIPPED * max(source.count or done, FEWEST_TO_JUDGE)
        faults = [(name, reason) for name, reason in part["skipped"] if reason != MASK]
        if faults and (many or failed == done):
            name, reason = faults[0]
            cure = "" if reason == VANISHES else "\nMend or remove them, or name the right columns."
            raise UserError(
                f"{failed:,} of the first {done:,} samples cannot be used, such as {name}: "
                f"{reason}.{cure}"
            )
        files.write_json(path, part, indent=None)
