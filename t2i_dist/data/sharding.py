"""The first half of `prepare`: records become WebDataset tars, a resumable part at a time."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import batched, chain, islice
from pathlib import Path
from typing import NamedTuple, TypedDict

from t2i_dist import formats
from t2i_dist.data import conforming, prepared
from t2i_dist.data.conforming import VANISHES, Item
from t2i_dist.data.images import Frame
from t2i_dist.data.readers import Source
from t2i_dist.data.readers.source import MASK
from t2i_dist.data.shard_writer import ShardWriter
from t2i_dist.errors import UserError
from t2i_dist.runtime import files, hardware, progress
from t2i_dist.runtime.world import World

PARTS = f"records-{formats.VERSION}"  # so that no release carries on from another's
RECORDS_A_PART = 10_000
PIXEL_BYTES_A_PART = 256 << 20
TEST_SHARE = 0.05
MOST_SKIPPED = 0.25  # more than this share points to a wrong source, and not to a few bad files
FEWEST_TO_JUDGE = 20


class Entry(NamedTuple):
    """A usable record. If an earlier one of its split has the same picture, it is a copy."""

    name: str
    key: str  # the split, a slash, and the hash of the picture's content
    label: int | None
    captions: tuple[str, ...]
    from_folder: bool
    is_padded: bool
    stored: str  # a hash of its pixels; empty for a copy, which has none
    offset: int = 0
    length: int = 0
    checksum: int = 0
    bucket: int = 0
    tar: int | None = None  # the number of the user's own, for a set in place

    @property
    def split(self) -> str:
        return self.key.partition("/")[0]


class Part(TypedDict):
    """Written last, it commits the shard that each split got from some consecutive records."""

    number: int
    shards: dict[str, files.Seal]
    usable: int
    copies: list[Entry]
    skipped: list[tuple[str, str]]  # name and reason


def shard_name(split: str, number: int) -> str:
    return f"{split}/{number:06d}.tar"


def finished_parts(folder: Path) -> Iterator[Part]:
    for path in sorted((folder / PARTS).glob("*.json")):
        part = json.loads(path.read_bytes())
        yield Part(part, copies=list(map(Entry._make, part["copies"])))  # type: ignore[misc]


def _entries_path(folder: Path, number: int) -> Path:
    return folder / PARTS / f"{number:06d}.entries"


def stored_entries(folder: Path, part: Part) -> Iterator[Entry]:
    """Those that are no copies. They are most of a part, so they have a file of their own."""
    return map(Entry._make, json.loads(_entries_path(folder, part["number"]).read_bytes()))


def split_by_content(digest: bytes, test_share: float) -> str:
    """A picture stays in its split, whatever joins the set. A larger share only adds to test."""
    return "test" if int.from_bytes(digest[:6]) < test_share * 2**48 else "train"


class _Sharder:
    """Stores each picture once in its split, and keeps count of what it has been given."""

    def __init__(self, source: Source, folder: Path, test_share: float | None) -> None:
        self.source, self.folder, self.test_share = source, folder, test_share
        self.keys: set[str] = set()
        self.rows = dict.fromkeys(prepared.SPLITS, 0)
        self.parts = self.done = self.failed = 0
        for part in finished_parts(folder):
            for entry in stored_entries(folder, part):
                self.keys.add(entry.key)
                self.rows[entry.split] += 1
            self.count(part)

    def count(self, part: Part) -> None:
        self.parts += 1
        self.done += part["usable"] + len(part["skipped"])
        self.failed += sum(reason != MASK for _, reason in part["skipped"])

    def write_part(self, items: Iterable[Item]) -> Part:
        part = Part(number=self.parts, shards={}, usable=0, copies=[], skipped=[])
        entries = []
        writers: dict[str, ShardWriter] = {}
        with ExitStack() as stack:
            for number, item in enumerate(items, self.done):
                if item.fault:
                    part["skipped"].append((item.name, item.fault))
                    continue
                split = self._split(item)
                key = f"{split}/{item.digest}"
                said = item.name, key, item.label, item.captions, item.from_folder, item.is_padded
                if key in self.keys:
                    part["copies"].append(Entry(*said, ""))
                    continue
                if not item.place and split not in writers:
                    writer = ShardWriter(self.folder / shard_name(split, self.parts))
                    writers[split] = stack.enter_context(closing(writer))
                tar, offset, length = item.place or self._write_sample(writers[split], number, item)
                checksum = prepared.checksum(item.content, self.rows[split])
                entry = Entry(*said, item.stored, offset, length, checksum, item.bucket, tar)
                entries.append(entry)
                self.keys.add(key)
                self.rows[split] += 1
            for split in sorted(writers):
                part["shards"][shard_name(split, self.parts)] = writers[split].finish()
        files.write_json(_entries_path(self.folder, self.parts), entries, indent=None)
        part["usable"] = len(entries) + len(part["copies"])
        return part

    def _split(self, item: Item) -> str:
        if self.test_share is None and item.split:
            return item.split
        share = TEST_SHARE if self.test_share is None else self.test_share
        return split_by_content(bytes.fromhex(item.digest), share)

    def _write_sample(self, writer: ShardWriter, number: int, item: Item) -> tuple[None, int, int]:
        key = f"{number:09d}"
        offset = writer.add(f"{key}.png", item.content)
        if item.label is not None:
            writer.add(f"{key}.cls", b"%d" % item.label)
        caption = item.captions[0] if item.captions else self.source.classes[item.label or 0]
        writer.add(f"{key}.txt", caption.encode())
        return None, offset, len(item.content)

    def write(self, items: Iterator[Item], per_part: int) -> None:
        total = self.source.count
        with progress.bar("Images", total, "images", initial=self.done) as bar:
            counted = (group for group in batched(items, 32) if bar.update(len(group)) or True)
            stream = chain.from_iterable(counted)
            for first in stream:
                part = self.write_part(chain([first], islice(stream, per_part - 1)))
                path = self.folder / PARTS / f"{self.parts:06d}.json"
                self.count(part)
                self._check_faults(part)
                files.write_json(path, part, indent=None)

    def _check_faults(self, part: Part) -> None:
        done, failed = self.done, self.failed
        # A sorted source may hold all of its bad files together, so the whole set is the measure.
        many = failed > MOST_SKIPPED * max(self.source.count or done, FEWEST_TO_JUDGE)
        faults = [(name, reason) for name, reason in part["skipped"] if reason != MASK]
        if faults and (many or failed == done):
            name, reason = faults[0]
            cure = "" if reason == VANISHES else "\nMend or remove them, or name the right columns."
            raise UserError(
                f"{failed:,} of the first {done:,} samples cannot be used, such as {name}: "
                f"{reason}.{cure}"
            )


def write_shards(
    source: Source,
    folder: Path,
    frame: Frame,
    test_share: float | None,
    world: World,
    in_place: bool = False,
) -> None:
    """A collective, which carries on after the parts that `folder` holds.

    `test_share` overrides a given split.
    """
    scratch, finished = folder / PARTS / "items", folder / PARTS / "sharded"
    pixel_bytes = frame.sides[0] * frame.sides[1] * frame.channels
    per_part = min(RECORDS_A_PART, PIXEL_BYTES_A_PART // (1 if in_place else pixel_bytes))

    def write() -> None:
        sharder = _Sharder(source, folder, test_share)
        if world.size > 1:
            items: Iterator[Item] = islice(conforming.collected(scratch), sharder.done, None)
        else:
            records = islice(source.records(), sharder.done, None)
            items = conforming.conformed(records, frame, in_place, hardware.cores())
        sharder.write(items, per_part)
        files.write(finished, b"")
        shutil.rmtree(scratch, ignore_errors=True)

    if not world.first(finished.exists):
        if world.size > 1:
            conforming.share_out(source, frame, in_place, scratch, world)
        world.first(write)
