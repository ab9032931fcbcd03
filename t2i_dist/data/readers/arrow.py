"""Parquet and Arrow files that hold images, as Hugging Face writes them, or that name them."""

import contextlib
import json
import posixpath
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from t2i_dist.data.readers.columns import Columns, Row
from t2i_dist.data.readers.files import base_name, folder_of, read_start, reading
from t2i_dist.data.readers.labels import Labels
from t2i_dist.data.readers.listing import Listing
from t2i_dist.data.readers.rows import Table, gather
from t2i_dist.data.readers.source import Options, Picture, Record, Source, record
from t2i_dist.data.readers.splits import default_split, file_split, settle, split_named
from t2i_dist.errors import UserError

PARQUET = (".parquet", ".pq")
ARROW = (".arrow", ".feather")


class _Opened(NamedTuple):
    schema: Any
    count_rows: Callable[[], int]
    batches: Callable[[list[str], int], Iterable[Any]]  # of these columns, and at most this size


def read(listing: Listing, options: Options) -> Source | None:
    root, layout, names = listing.root, "parquet", listing.named(*PARQUET)
    if not names:
        # `Dataset.map` leaves changed copies of the rows in cache-*.arrow.
        layout = "Arrow files"
        names = [name for name in listing.named(*ARROW) if not base_name(name).startswith("cache-")]
    if not names:
        return None
    files: dict[str, Columns] = {}
    embedded, known, count = True, set(), 0
    for name in names:
        with _open(listing, name) as file:
            schema, found = file.schema, file.schema.names
            count += file.count_rows()
            pictures = [field.name for field in schema if _holds_bytes(field.type)]
        files[name] = columns = Columns.choose(listing.file(name), found, options, pictures)
        embedded &= columns.image in pictures
        known.add(options.classes or _class_names(schema, columns.label))
    if len(known - {()}) > 1:
        raise UserError(f"The files in {root} ({layout}) differ in their classes. Give one set.")

    def rows(name: str, *wanted: str) -> Iterator[tuple[int, Row]]:
        """The wanted columns, with the label and the split. Rows count from 0, as in pyarrow."""
        columns = files[name]
        chosen = list(dict.fromkeys(filter(None, (*wanted, columns.label, columns.split))))
        with _open(listing, name) as file:
            batches = file.batches(chosen, 32 if columns.image in chosen else 4096)
            yield from enumerate(row for batch in batches for row in batch.to_pylist())

    if not embedded:
        tables = (Table(name, c, rows(name, c.image, *c.captions)) for name, c in files.items())
        return gather(layout, listing, tables, max(known), options)
    first = listing.file(names[0])
    if not count:
        raise UserError(f"{first} has no rows, so it may be incomplete. Copy it again.")

    def split_of(name: str, row: Row) -> str | None:
        return split_named(files[name].text_of(row, files[name].split)) or file_split(name)

    seen = {
        (columns.text_of(row, columns.label), split_of(name, row))
        for name, columns in files.items()
        for _, row in (rows(name) if columns.label or columns.split else [(0, {})])
    }
    labels = Labels((label for label, _ in seen), max(known))
    default = default_split(split for _, split in seen)
    captions = (
        any(c.captions_of(row)) for n, c in files.items() for _, row in rows(n, *c.captions)
    )
    if options.needs_text and not labels.names and not any(captions):
        raise UserError(f"{first} has only empty captions. Try another --caption-column.")

    def records() -> Iterator[Record]:
        for name, columns in files.items():
            for number, row in rows(name, columns.image, *columns.captions):
                image = _image(row[columns.image], listing, name)
                label = labels.index(columns.text_of(row, columns.label))
                split = settle(split_of(name, row), default)
                yield record(f"{name}:row {number}", image, columns.captions_of(row), label, split)

    return Source(layout, labels.names, count, listing, names, records)


@contextlib.contextmanager
def _open(listing: Listing, name: str) -> Iterator[_Opened]:
    import pyarrow.ipc  # Only this layout pays for the import.
    import pyarrow.parquet

    file, is_parquet = listing.seekable(name), name.lower().endswith(PARQUET)
    native = pyarrow.OSFile if is_parquet else pyarrow.memory_map
    with (
        reading(file, pyarrow.ArrowException, ValueError, KeyError, OverflowError),
        native(str(file)) if isinstance(file, Path) else file.open("rb") as stream,
    ):
        if is_parquet:
            # Unbuffered, a whole row group is read at once, and that may be the whole file.
            table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
            yield _Opened(
                table.schema_arrow,
                lambda: table.metadata.num_rows,
                lambda names, size: table.iter_batches(size, columns=names, use_threads=False),
            )
            return
        if read_start(file, 6) == b"ARROW1":
            reader = pyarrow.ipc.open_file(stream)
            whole = map(reader.get_batch, range(reader.num_record_batches))
        else:
            whole = reader = pyarrow.ipc.open_stream(stream)

        def batches(names: list[str], size: int) -> Iterator[Any]:
            for batch in whole:
                part = batch.select(names)
                part.validate(
                    full=True
                )  # Arrow trusts a file's offsets, and would crash on bad ones.
                yield from (part.slice(start, size) for start in range(0, len(part), size))

        yield _Opened(reader.schema, lambda: sum(batch.num_rows for batch in whole), batches)


def _holds_bytes(kind: Any) -> bool:
    if str(kind).startswith("struct") and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
        return str(kind) == "null" or _holds_bytes(kind)
    return str(kind) in ("binary", "large_binary", "binary_view")


def _image(cell: dict[str, Any] | bytes | None, listing: Listing, table: str) -> Picture | None:
    if not isinstance(cell, dict):
        return cell
    if cell["bytes"] is None and isinstance(path := cell.get("path"), str) and path:
        return listing.file(posixpath.join(folder_of(table), path))
    return cell["bytes"]


def _class_names(schema: Any, column: str | None) -> tuple[str, ...]:
    """The names of a Hugging Face `ClassLabel`."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return tuple(map(str, features[column]["names"]))
    except (KeyError, TypeError, ValueError, RecursionError):
        return ()
