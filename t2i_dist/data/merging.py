"""Samples from the entries that sharding left: a picture's copies give it their captions."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from t2i_dist.data import sharding
from t2i_dist.data.sharding import Entry


class Sample(NamedTuple):
    entry: Entry  # the one whose image is stored
    split: str
    shard: int  # its number within the split, or among the user's tars
    copies: Sequence[Entry]
    labels: Sequence[int]  # several if the source disagrees with itself; the first is the sample's
    captions: Sequence[str]


def _merged(entries: list[Entry]) -> tuple[list[int], list[str]]:
    """Labels and captions. A folder's name counts only if no copy has a caption of its own."""
    labels = dict.fromkeys(entry.label for entry in entries if entry.label is not None)
    entries = [e for e in entries if e.captions and not e.from_folder] or entries
    return list(labels), list(dict.fromkeys(text for entry in entries for text in entry.captions))


def samples(folder: Path) -> Iterator[list[Sample]]:
    """Those of each part. Only the copies are held in memory."""
    copies: dict[str, list[Entry]] = {}
    for part in sharding.finished_parts(folder):
        for entry in part["copies"]:
            copies.setdefault(entry.key, []).append(entry)
    shards = {"train": 0, "test": 0}

    def sample(entry: Entry) -> Sample:
        split, own = entry.split, copies.get(entry.key, ())
        labels = () if entry.label is None else (entry.label,)
        said = _merged([entry, *own]) if own else (labels, entry.captions)
        return Sample(entry, split, shards[split] if entry.tar is None else entry.tar, own, *said)

    for part in sharding.finished_parts(folder):
        yield list(map(sample, sharding.stored_entries(folder, part)))
        for name in part["shards"]:
            shards[name.partition("/")[0]] += 1
