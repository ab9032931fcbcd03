"""Samples from the entries that sharding left: a picture's copies give it their captions."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from t2i_dist.data import sharding
from t2i_dist.data.sharding import Entry


class Sample(NamedTuple):
    entry: Entry  # the one whose image is stored
    copies: list[Entry]
    shard: int  # its number within the split, or among the user's tars

    @property
    def labels(self) -> list[int]:
        """More than one means that the source disagrees with itself. The first is the sample's."""
        if not self.copies:
            return [] if self.entry.label is None else [self.entry.label]
        entries = (self.entry, *self.copies)
        return list(dict.fromkeys(entry.label for entry in entries if entry.label is not None))

    @property
    def captions(self) -> list[str]:
        """A folder's name counts only if no copy has a caption of its own."""
        if not self.copies:
            return list(self.entry.captions)
        entries = [self.entry, *self.copies]
        entries = [e for e in entries if e.captions and not e.from_folder] or entries
        return list(dict.fromkeys(caption for entry in entries for caption in entry.captions))


def samples(folder: Path) -> Iterator[list[Sample]]:
    """Those of each part. Only the copies are held in memory."""
    copies: dict[str, list[Entry]] = {}
    for part in sharding.finished_parts(folder):
        for entry in part["copies"]:
            copies.setdefault(entry.key, []).append(entry)
    shards = {"train": 0, "test": 0}
    for part in sharding.finished_parts(folder):
        yield [
            Sample(e, copies.get(e.key, []), shards[e.split] if e.tar is None else e.tar)
            for e in sharding.stored_entries(folder, part)
        ]
        for name in part["shards"]:
            shards[name.partition("/")[0]] += 1
