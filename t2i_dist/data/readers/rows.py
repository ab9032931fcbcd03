"""From rows that name image files to a source: shared by text tables, COCO and parquet."""

import os
import posixpath
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from t2i_dist.data.readers.columns import Columns, Row
from t2i_dist.data.readers.files import Listing, base_name
from t2i_dist.data.readers.labels import Labels
from t2i_dist.data.readers.source import MISSING, Mismatch, Record, Source, record
from t2i_dist.data.readers.splits import (
    default_split,
    file_split,
    folder_split,
    settle,
    split_named,
)
from t2i_dist.errors import UserError


@dataclass(frozen=True)
class Table:
    """`name` is relative to the source's root. Each row comes with its number in the file."""

    name: str
    columns: Columns
    rows: Iterable[tuple[int, Row]]


@dataclass(slots=True)
class _Sample:
    captions: tuple[str, ...]
    label: str
    split: str | None
    fault: str | None


def fitting(
    listing: Listing, names: Iterable[str], open_table: Callable[[str], Table | None]
) -> list[Table]:
    """The tables among `names`. Those with other columns matter only if no captions are found."""
    tables, mismatches = [], []
    for name in names:
        try:
            tables.append(open_table(name))
        except Mismatch as mismatch:
            mismatches.append(mismatch)
    if mismatches and not any(tables) and not listing.caption_files:
        # Falling back on the folders' names would drop the table's captions in silence.
        raise UserError(mismatches[0])
    return list(filter(None, tables))


def gather(
    layout: str, listing: Listing, tables: Iterable[Table], classes: tuple[str, ...]
) -> Source:
    """Merge the rows of each image, wherever they stand."""
    root, finder = listing.root, _Finder(listing)
    samples: dict[str, _Sample] = {}
    files = []
    for table in tables:
        files.append(table.name)
        for name, new in _samples(table, finder):
            if (old := samples.setdefault(name, new)) is not new:
                old.captions += new.captions
                old.label = old.label or new.label
                if new.label not in ("", old.label):
                    old.fault = "its rows give different labels"
    labels = Labels((sample.label for sample in samples.values()), classes)
    if not labels.names and not any(any(sample.captions) for sample in samples.values()):
        raise UserError(
            f"{root / files[0]} has no captions or labels in its rows. "
            "Fill them in, or name another column with --caption-column."
        )
    names = sorted(samples)
    default = default_split(sample.split for sample in samples.values())

    def records() -> Iterator[Record]:
        for name in names:
            sample = samples[name]
            label, split = labels.index(sample.label), settle(sample.split, default)
            yield record(name, root / name, sample.captions, label, split, sample.fault)

    return Source(layout, labels.names, len(names), root, files + names, records)


def _samples(table: Table, finder: "_Finder") -> Iterator[tuple[str, _Sample]]:
    columns, own_split = table.columns, file_split(table.name)
    written, samples = [], []
    for number, row in table.rows:
        path = columns.text_of(row, columns.image).replace("\\", "/")
        label = sys.intern(columns.text_of(row, columns.label))
        split = split_named(columns.text_of(row, columns.split)) or own_split
        sample = _Sample(tuple(columns.captions_of(row)), label, split, None)
        if path:
            written.append(path)
            samples.append(sample)
        else:
            sample.fault = "row names no image"
            yield f"{table.name}:row {number}", sample
    if not written:
        raise UserError(f"{columns.path} names no images. Fill it in, or copy it again.")
    for sample, (name, fault) in zip(samples, finder.find(table.name, written), strict=True):
        inside = name.removeprefix(f"{finder.root}/")
        # Folders above the source, such as /scratch/test/, say nothing of its samples.
        below = inside if not inside.startswith("/") else "/".join(inside.split("/")[-2:])
        sample.split, sample.fault = sample.split or folder_split(below), fault
        yield inside, sample
    if all(sample.fault for sample in samples):
        raise UserError(
            f"Cannot find the images that {columns.path} names, such as {written[0][:200]!r} "
            f"({samples[0].fault}).\nWrite their paths relative to that file, or name another "
            "column with --image-column. Nothing is downloaded."
        )


class _Finder:
    """Tables give paths from their own folder, from elsewhere, or as bare file names."""

    def __init__(self, listing: Listing) -> None:
        self.listing, self.root = listing, listing.root

    def find(self, table: str, written: list[str]) -> Iterator[tuple[str, str | None]]:
        """For each path, its name from the root and its fault."""
        # One folder serves the whole table, or a missing train/1.png would become test/1.png.
        probes = written[:: len(written) // 100 + 1]
        bases = (posixpath.dirname(table), "", "..", str(Path.cwd()))
        hits = [sum(self._exists(posixpath.join(base, p)) for p in probes) for base in bases]
        if not any(hits[:2]):
            searched = [self._search(path, file_split(table)) for path in written]
            if not any(hits) or any(fault is None for _, fault in searched):
                yield from searched
                return
        base = bases[hits.index(max(hits[:2]) or max(hits))]
        for path in written:
            name = posixpath.normpath(posixpath.join(base, path))
            yield name, None if self._exists(name) else MISSING

    def _exists(self, name: str) -> bool:
        # Unlike Path.is_file, this takes any text, such as a caption too long to be a name.
        return os.path.isfile(self.root / name)  # noqa: PTH113

    def _search(self, path: str, split: str | None) -> tuple[str, str | None]:
        tail = f"/{posixpath.normpath(path)}"
        names = [n for n in self._by_name.get(base_name(path), ()) if f"/{n}".endswith(tail)]
        if split and len(names) > 1:
            names = [name for name in names if folder_split(name) == split] or names
        if len(names) == 1:
            return names[0], None
        return path, "several images have this name" if names else MISSING

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        listing, prefix = self.listing, ""
        if listing.single:
            # COCO keeps its images beside the folder of annotations.
            prefix = "../" if self.root.name.lower() == "annotations" else ""
            listing = Listing(self.root / prefix, listing.ignore)
        names: dict[str, list[str]] = {}
        for name in listing.images:
            names.setdefault(base_name(name), []).append(prefix + name)
        return names
