"""Recognise how a user's set lies on disk, and list its samples without decoding them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from t2i_dist.data.readers import arrays, arrow, cifar, coco, folders, idx, tables, tars
from t2i_dist.data.readers.files import base_name
from t2i_dist.data.readers.labels import read_classes
from t2i_dist.data.readers.leftovers import UNREAD_ARCHIVES, UNREAD_PICTURES, suffix
from t2i_dist.data.readers.listing import Listing
from t2i_dist.data.readers.source import (
    NO_CAPTION,
    TOO_LONG,
    Lines,
    Mismatch,
    NotFound,
    Options,
    Record,
    Source,
    writable,
)
from t2i_dist.errors import UserError

__all__ = ["Lines", "Record", "Source", "Uncaptioned", "open_source"]

# The most specific come first: img2dataset leaves parquet files beside its tars, and the images
# of a table may lie in folders that are no classes.
READERS = (
    idx.read,
    cifar.read,
    tars.read,
    arrow.read,
    coco.read,
    tables.read,
    folders.read_captions,
    arrays.read,
    folders.read_class_folders,
)


class Uncaptioned(NotFound):
    """There are images, and nothing that says what they show."""


def open_source(
    path: Path,
    *,
    classes: Path | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    label_column: str | None = None,
    lines: Lines | None = None,
    caption: str | None = None,
    ignore: Sequence[Path] = (),
    scratch: Path | None = None,
) -> Source:
    """Open a folder or a single file, leaving out the folders in `ignore`.

    A compressed tar is unpacked to a nameless file in the folder `scratch`.
    """
    if caption is not None and (classes or caption_column or label_column or lines):
        raise UserError(
            "--caption replaces all captions and labels. Leave out --classes, --lines, "
            "--caption-column and --label-column."
        )
    names = read_classes(classes) if classes else ()
    options = Options(names, image_column, caption_column, label_column, lines, caption is None)
    source = _search(path, Listing(path, ignore, scratch), options)
    if classes and not source.classes:
        raise UserError(
            f"--classes names labels, but {path} ({source.layout}) has none. "
            "Leave it out, or name the labels' column with --label-column."
        )
    if lines and not source.has_lines:
        raise UserError(f"{path} ({source.layout}) has no caption files. Leave out --lines.")
    return source if caption is None else _recaptioned(source, writable(caption).strip())


def _search(path: Path, listing: Listing, options: Options) -> Source:
    """Archives stay shut if the loose files are a set of like size: often, their unpacked copy."""
    while True:
        try:
            source = _recognise(path, listing, options)
        except NotFound:
            if not listing.archives:
                raise
        else:
            shut = sum(map(listing.size, set(listing.archives).difference(source.files)))
            if not shut or shut <= 2 * sum(map(listing.size, source.files)):
                return source
        listing.open_archives()


def _recognise(path: Path, listing: Listing, options: Options) -> Source:
    mismatches = []
    for read in READERS:
        try:
            if source := read(listing, options):
                return source
        except Mismatch as mismatch:
            mismatches.append(mismatch)
    raise mismatches[0] if mismatches else _unrecognised(path, listing)


def _recaptioned(source: Source, caption: str) -> Source:
    def records(*piece: int) -> Iterator[Record]:
        for record in source.read(*piece):
            fault = None if record.fault in (NO_CAPTION, TOO_LONG) else record.fault
            yield record._replace(captions=(caption,), label=None, fault=fault)

    return replace(source, classes=(), read=records, doubt=None)


def _unrecognised(path: Path, listing: Listing) -> NotFound:
    if listing.images:
        return Uncaptioned(
            f"{path} has images, but no captions or labels: no x.txt or x.json for x.png, no "
            "folder for each class, and no table such as metadata.csv.\nAdd them, or give every "
            'image one text with --caption "a photo". With --caption "" it trains without text.'
        )
    if packed := listing.named(*UNREAD_ARCHIVES):
        return NotFound(f"{listing.file(packed[0])} is not a zip or a tar. Extract it first.")
    if pictures := listing.named(*UNREAD_PICTURES):
        return NotFound(f"{path} has only {suffix(pictures[0])} pictures. Convert them to PNG.")
    if any(base_name(name) == "data_batch_1" for name in listing.names):
        return NotFound(
            f"{path} holds CIFAR's pickles, which could run code as they load. "
            "Use the binary version, which `t2i-dist prepare cifar10` downloads."
        )
    return NotFound(
        f"{path} has no images.\nLooked for image files, zips, tars, and parquet, Arrow, NumPy, "
        "IDX and CIFAR files."
    )
