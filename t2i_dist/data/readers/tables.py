"""Text tables that name image files: `metadata.jsonl`, open_clip's and Flickr's tables."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from t2i_dist.data.readers import delimited
from t2i_dist.data.readers.columns import Columns, Row, key
from t2i_dist.data.readers.files import Listing, base_name, parse_json, read_text, reading, stem
from t2i_dist.data.readers.rows import Table, fitting, gather
from t2i_dist.data.readers.source import Mismatch, Options, Source
from t2i_dist.data.readers.splits import file_split
from t2i_dist.errors import UserError

JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", *JSON_LINES)
# Most files with these suffixes are no tables, so their names must say that they are.
NAMED_TABLES = (".txt", ".json")


def read(listing: Listing, options: Options) -> Source | None:
    def open_table(name: str) -> Table:
        try:
            return _open(listing.root, name, options)
        except Mismatch as mismatch:
            if _is_metadata(name) and name.lower().endswith(TABLES):
                raise UserError(mismatch) from mismatch
            raise

    tables = fitting(listing, _candidates(listing), open_table)
    return gather("a table beside images", listing, tables, options.classes) if tables else None


def _candidates(listing: Listing) -> list[str]:
    names = listing.named(*TABLES, *NAMED_TABLES)
    if listing.single:
        return names
    if metadata := list(filter(_is_metadata, listing.named(*TABLES))):
        return metadata
    images = {*map(stem, listing.images), *listing.images}
    return [
        name
        for name in names
        if (name.lower().endswith(TABLES) or re.search("caption|metadata", base_name(name), re.I))
        and stem(name) not in images
        and _may_name_images(listing.root / name)
    ]


def _is_metadata(name: str) -> bool:
    return stem(base_name(name)).lower() == "metadata"


def _may_name_images(path: Path) -> bool:
    """Leave logs and statistics alone, but not a split's table that is empty, or one in UTF-16."""
    with reading(path), path.open("rb") as file:
        start = file.read(100_000).replace(b"\0", b"")
    return bool(re.search(delimited.IMAGE_NAME.encode(), start) if start else file_split(path.name))


def _open(root: Path, name: str, options: Options) -> Table:
    path = root / name
    text = read_text(path)
    if not text.strip():
        raise UserError(f"{path} is empty, so it may be incomplete. Fill it in, or copy it again.")
    if not name.lower().endswith((".json", *JSON_LINES)):
        return Table(name, *delimited.read(path, text, options))
    objects = _objects(path, text)
    first = list(itertools.islice(objects, 1000))
    spelling = {key(column): column for _, row in reversed(first) for column in row}
    columns = Columns.choose(path, list(spelling.values()), options)
    rows = (
        (number, {spelling.get(key(column), column): cell for column, cell in row.items()})
        for number, row in itertools.chain(first, objects)
    )
    return Table(name, columns, rows)


def _objects(path: Path, text: str) -> Iterator[tuple[int, Row]]:
    """The rows of a JSON array, or of a file with an object on each line."""
    values: Iterable[tuple[int, Any]]
    if re.match(r"\s*\[", text):
        values = enumerate(parse_json(text, path), 1)
    elif path.suffix.lower() == ".json" and not re.match(r"\s*\{.*\}\s*\n\s*\{", text):
        values = [(1, parse_json(text, path))]
    else:
        lines = enumerate(text.split("\n"), 1)
        values = ((n, parse_json(line, path, n)) for n, line in lines if line.strip())
    for number, value in values:
        if not isinstance(value, dict):
            raise UserError(
                f'{path}, row {number}, is no object. Write {{"file_name": ..., "text": ...}}.'
            )
        yield number, value
