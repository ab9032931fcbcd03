"""Recognise how a user's set lies on disk, and list its samples without decoding them."""

from collections.abc import Sequence
from pathlib import Path

from t2i_dist.data.readers import coco, folders, idx, parquet, tables, tars
from t2i_dist.data.readers.files import Listing
from t2i_dist.data.readers.labels import read_classes
from t2i_dist.data.readers.source import Mismatch, Options, Record, Source
from t2i_dist.errors import UserError

__all__ = ["Record", "Source", "Uncaptioned", "open_source"]

# The most specific come first: img2dataset leaves parquet files beside its tars, and the images
# of a table may lie in folders that are no classes.
READERS = (
    idx.read,
    tars.read,
    parquet.read,
    coco.read,
    tables.read,
    folders.read_captions,
    folders.read_class_folders,
)


class Uncaptioned(UserError):
    """There are images, and nothing that says what they show."""


def open_source(
    path: Path,
    *,
    classes: Path | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    label_column: str | None = None,
    ignore: Sequence[Path] = (),
) -> Source:
    """Open a folder or a single file, leaving out the folders in `ignore`."""
    names = read_classes(classes) if classes else ()
    options = Options(names, image_column, caption_column, label_column)
    listing = Listing(path, ignore)
    mismatches = []
    for read in READERS:
        try:
            source = read(listing, options)
        except Mismatch as mismatch:
            mismatches.append(mismatch)
            continue
        if source is None:
            continue
        if classes and not source.classes:
            raise UserError(
                f"--classes names labels, but {path} ({source.layout}) has none. "
                "Leave it out, or name the labels' column with --label-column."
            )
        return source
    raise mismatches[0] if mismatches else _unrecognised(path, listing)


def _unrecognised(path: Path, listing: Listing) -> UserError:
    if listing.images:
        problem = "has images, but no captions or labels"
    elif listing.named(".zip", ".7z", ".rar"):
        problem = "is packed in an archive that must be extracted first"
    else:
        problem = "has no images"
    return (Uncaptioned if listing.images else UserError)(
        f"{path} {problem}.\nLooked for x.txt or x.caption beside x.png, a folder for each class, "
        "a table such as metadata.jsonl or metadata.csv, COCO captions_*.json, parquet files, "
        "WebDataset tars and IDX files."
    )
