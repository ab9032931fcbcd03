"""From rows that name image files to a source: shared by text tables, COCO, parquet and Arrow."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from t2i_dist.data.readers.columns import Columns, Row, as_text
from t2i_dist.data.readers.files import IMAGE_SUFFIXES
from t2i_dist.data.readers.finder import Finder
from t2i_dist.data.readers.labels import Labels
from t2i_dist.data.readers.listing import Listing
from t2i_dist.data.readers.source import (
    Mismatch,
    NotFound,
    Options,
    Record,
    Source,
    record,
    writable,
)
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
    captions: list[str]
    label: str
    split: str | None
    fault: str | None


def fitting(
    listing: Listing,
    names: Iterable[str],
    open_table: Callable[[str], Table | None],
    options: Options,
    error: type[NotFound] = NotFound,
) -> list[Table]:
    """The tables among `names`. Those with other columns matter only if no captions are found."""
    tables, mismatches = [], []
    for name in names:
        try:
            tables.append(open_table(name))
        except Mismatch as mismatch:
            mismatches.append(mismatch)
    if mismatches and options.needs_text and not any(tables) and not listing.caption_files:
        # Falling back on the folders' names would drop the table's captions in silence.
        raise error(mismatches[0])
    return list(filter(None, tables))


def gather(
    layout: str,
    listing: Listing,
    tables: Iterable[Table],
    classes: tuple[str, ...],
    options: Options,
) -> Source:
    """Merge the rows of each image, wherever they stand."""
    finder = Finder(listing)
    samples: dict[tuple[str, bool], _Sample] = {}  # an image that is in both splits has two
    files = []
    for table in tables:
        files.append(table.name)
        for name, new in _samples(table, finder):
            if (old := samples.setdefault((name, new.split == "test"), new)) is not new:
                old.captions += new.captions
                old.label = old.label or new.label
                if new.label not in ("", old.label):
                    old.fault = "its rows give different labels"
    labels = Labels((sample.label for sample in samples.values()), classes)
    captions = (any(sample.captions) for sample in samples.values())
    if options.needs_text and not labels.names and not any(captions):
        raise UserError(
            f"{listing.file(files[0])} has no captions or labels in its rows. "
            "Fill them in, or name another column with --caption-column."
        )
    keys = sorted(samples)
    default = default_split(sample.split for sample in samples.values())

    def records() -> Iterator[Record]:
        for key in keys:
            name, sample = key[0], samples[key]
            label, split = labels.index(sample.label), settle(sample.split, default)
            yield record(name, listing.file(name), sample.captions, label, split, sample.fault)

    files += dict.fromkeys(name for name, _ in keys)
    return Source(layout, labels.names, len(keys), listing, files, records)


def _refuse_other_image_column(columns: Columns, row: Row) -> None:
    """Row numbers under `id` could match numbered images, and pair them with the wrong text."""
    for name, cell in row.items():
        if name != columns.image and str(as_text(cell)).lower().endswith(IMAGE_SUFFIXES):
            raise UserError(
                f"{columns.path} has two columns that may name its images, {columns.image!r} and "
                f"{name!r}. Choose with --image-column."
            )


def _samples(table: Table, finder: Finder) -> Iterator[tuple[str, _Sample]]:
    columns, own_split = table.columns, file_split(table.name)
    written: list[str] = []
    samples = []
    for number, row in table.rows:
        path = writable(columns.text_of(row, columns.image)).replace("\\", "/")
        label = sys.intern(columns.text_of(row, columns.label))
        split = split_named(columns.text_of(row, columns.split)) or own_split
        sample = _Sample(columns.captions_of(row), label, split, None)
        if columns.is_by_id and not written:
            _refuse_other_image_column(columns, row)
        if path:
            written.append(path)
            samples.append(sample)
        else:
            sample.fault = "row names no image"
            yield f"{table.name}:row {number}", sample
    if not written:
        raise UserError(f"{columns.path} names no images. Fill it in, or copy it again.")
    for sample, (name, fault) in zip(samples, finder.find(table.name, written), strict=True):
        inside = name.removeprefix(f"{finder.listing.root}/")
        # Folders above the source, such as /scratch/test/, say nothing of its samples.
        below = inside if not inside.startswith("/") else "/".join(inside.split("/")[-2:])
        sample.split, sample.fault = sample.split or folder_split(below), fault
        yield inside, sample
    if all(sample.fault for sample in samples):
        # Many a table of something else has a column `id`.
        is_stray = columns.is_by_id and finder.listing.caption_files
        raise (Mismatch if is_stray else NotFound)(
            f"Cannot find the images that {columns.path} names, such as {written[0][:200]!r} "
            f"({samples[0].fault}).\nWrite their paths relative to that file, or name another "
            "column with --image-column. Nothing is downloaded."
        )
