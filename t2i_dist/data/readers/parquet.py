"""Parquet files that hold images, as Hugging Face writes them, or that name image files."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from t2i_dist.data.readers.columns import Columns, Row
from t2i_dist.data.readers.files import Listing, reading
from t2i_dist.data.readers.labels import Labels
from t2i_dist.data.readers.rows import Table, gather
from t2i_dist.data.readers.source import Options, Record, Source, record
from t2i_dist.data.readers.splits import default_split, file_split, settle, split_named
from t2i_dist.errors import UserError

LAYOUT = "parquet"


def read(listing: Listing, options: Options) -> Source | None:
    root, names = listing.root, listing.named(".parquet", ".pq")
    if not names:
        return None
    files: dict[str, Columns] = {}
    embedded, known, count = True, set(), 0
    for name in names:
        with _open(root / name) as file:
            schema = file.schema_arrow
            count += file.metadata.num_rows
        pictures = [field.name for field in schema if _holds_bytes(field.type)]
        files[name] = columns = Columns.choose(root / name, schema.names, options, pictures)
        embedded &= columns.image in pictures
        known.add(options.classes or _class_names(schema, columns.label))
    if len(known - {()}) > 1:
        raise UserError(f"The parquet files in {root} differ in their classes. Give one set.")
    if not embedded:
        tables = (Table(name, c, _rows(c, c.image, *c.captions)) for name, c in files.items())
        return gather(LAYOUT, listing, tables, max(known))
    if not count:
        raise UserError(f"{root / names[0]} has no rows, so it may be incomplete. Copy it again.")

    def split_of(name: str, row: Row) -> str | None:
        return split_named(files[name].text_of(row, files[name].split)) or file_split(name)

    seen = {
        (columns.text_of(row, columns.label), split_of(name, row))
        for name, columns in files.items()
        for _, row in (_rows(columns) if columns.label or columns.split else [(0, {})])
    }
    labels = Labels((label for label, _ in seen), max(known))
    default = default_split(split for _, split in seen)
    captions = (any(c.captions_of(row)) for c in files.values() for _, row in _rows(c, *c.captions))
    if not labels.names and not any(captions):
        raise UserError(f"{root / names[0]} has only empty captions. Try another --caption-column.")

    def records() -> Iterator[Record]:
        for name, columns in files.items():
            for number, row in _rows(columns, columns.image, *columns.captions):
                image = _image(row[columns.image], columns.path.parent)
                label = labels.index(columns.text_of(row, columns.label))
                split = settle(split_of(name, row), default)
                yield record(f"{name}:row {number}", image, columns.captions_of(row), label, split)

    return Source(LAYOUT, labels.names, count, root, names, records)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    import pyarrow.parquet  # Only this layout pays for the import.

    # Unbuffered, a whole row group is read at once, and that may be the whole file.
    with (
        reading(path, pyarrow.ArrowException),
        pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file,
    ):
        yield file


def _rows(columns: Columns, *wanted: str) -> Iterator[tuple[int, Row]]:
    """The wanted columns, with the label and the split. Rows count from 0, as in pyarrow."""
    names = list(dict.fromkeys(filter(None, (*wanted, columns.label, columns.split))))
    with _open(columns.path) as file:
        size = 32 if columns.image in names else 4096
        batches: Iterable[Any] = file.iter_batches(size, columns=names, use_threads=False)
        yield from enumerate(row for batch in batches for row in batch.to_pylist())


def _holds_bytes(kind: Any) -> bool:
    return str(kind) in ("binary", "large_binary", "binary_view") or (
        str(kind).startswith("struct") and kind.get_field_index("bytes") >= 0
    )


def _image(cell: dict[str, Any] | bytes | None, folder: Path) -> Path | bytes | None:
    if not isinstance(cell, dict):
        return cell
    return folder / cell["path"] if cell["bytes"] is None and cell.get("path") else cell["bytes"]


def _class_names(schema: Any, column: str | None) -> tuple[str, ...]:
    """The names of a Hugging Face `ClassLabel`."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return tuple(map(str, features[column]["names"]))
    except (KeyError, TypeError, ValueError):
        return ()
