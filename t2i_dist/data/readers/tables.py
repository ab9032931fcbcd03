"""Text tables that name image files: `metadata.jsonl`, open_clip's and Flickr's tables."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from t2i_dist.data.readers import delimited
from t2i_dist.data.readers.columns import CAPTION, IMAGE, Columns, Row, key, matching
from t2i_dist.data.readers.files import (
    IMAGE_SUFFIXES,
    File,
    base_name,
    parse_json,
    read_start,
    read_text,
    stem,
)
from t2i_dist.data.readers.listing import Listing
from t2i_dist.data.readers.rows import Table, fitting, gather
from t2i_dist.data.readers.source import Mismatch, Options, Source
from t2i_dist.data.readers.splits import file_split
from t2i_dist.errors import UserError

JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", *JSON_LINES)
# Most files with these suffixes are no tables, so their names must say that they are.
NAMED_TABLES = (".txt", ".json")
NAMED = re.compile("caption|metadata", re.IGNORECASE)


def read(listing: Listing, options: Options) -> Source | None:
    def open_table(name: str) -> Table:
        try:
            return _open(listing.file(name), name, options)
        except Mismatch as mismatch:
            if options.needs_text and _is_metadata(name) and name.lower().endswith(TABLES):
                raise UserError(mismatch) from mismatch
            raise

    tables = fitting(listing, _candidates(listing), open_table, options)
    if not tables and not listing.caption_files:
        # Unlike a table that names image files, these leave the other layouts their turn.
        tables = fitting(listing, _guesses(listing), open_table, options, Mismatch)
    layout = "a table beside images"
    return gather(layout, listing, tables, options.classes, options) if tables else None


def _unpaired(listing: Listing, names: list[str]) -> list[str]:
    """Without the files that belong to one image, and Kaggle's example of made-up answers."""
    images = {base_name(n) for name in listing.images for n in (name, stem(name))} if names else ()
    return [n for n in names if base_name(stem(n)) not in images and "submission" not in n.lower()]


def _candidates(listing: Listing) -> list[str]:
    names = listing.named(*TABLES, *NAMED_TABLES)
    if listing.single:
        return names
    if metadata := list(filter(_is_metadata, listing.named(*TABLES))):
        return metadata
    names = [n for n in names if n.lower().endswith(TABLES) or NAMED.search(base_name(n))]
    return [name for name in _unpaired(listing, names) if _may_name_images(listing, name)]


def _is_metadata(name: str) -> bool:
    return stem(base_name(name)).lower() == "metadata"


def _may_name_images(listing: Listing, name: str) -> bool:
    """Leave logs and statistics alone, but not a split's table that is empty, or one in UTF-16."""
    start = _start(listing, name)
    return bool(re.search(delimited.IMAGE_NAME, start) if start else file_split(base_name(name)))


def _start(listing: Listing, name: str) -> str:
    return read_start(listing.file(name), 100_000).replace(b"\0", b"").decode(errors="replace")


def _guesses(listing: Listing) -> Iterator[str]:
    """Tables that name the images without their suffix, and JSON files under any name."""
    names = _unpaired(listing, listing.named(*TABLES, ".json"))
    stems = {stem(base_name(name)) for name in listing.images} if names else set()
    for name in names if stems else ():
        start = _start(listing, name).lstrip("\ufeff \r\n")
        if name.lower().endswith(".json") and re.match(r'\{\s*"[^"]*"\s*:\s*[{["n]', start):
            # A bare number is more often a class's key than an image's.
            words = re.findall(r'"([^"]*)"\s*:', start)[:100]
            words = [word for word in words if not word.isdigit() or NAMED.search(name)]
        else:
            words = [word.strip() for word in re.split(r'[\r\n\t,;|"]', start)]
            words = words if matching(words[:200], None, IMAGE) else []
        bases = (re.split(r"[/\\]", word)[-1] for word in words)
        if any((stem(b) if b.lower().endswith(IMAGE_SUFFIXES) else b) in stems for b in bases):
            yield name


def _open(path: File, name: str, options: Options) -> Table:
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


def _objects(path: File, text: str) -> Iterator[tuple[int, Row]]:
    """The rows of a JSON array, or of a file with an object on each line."""
    values: Iterable[tuple[int, Any]]
    if re.match(r"\s*\[", text):
        values = enumerate(parse_json(text, path), 1)
    elif path.name.lower().endswith(".json") and not re.match(r"\s*\{.*\}\s*\n\s*\{", text):
        values = enumerate(_keyed(parse_json(text, path)), 1)
    else:
        lines = enumerate(text.split("\n"), 1)
        values = ((n, parse_json(line, path, n)) for n, line in lines if line.strip())
    for number, value in values:
        if not isinstance(value, dict):
            raise UserError(
                f'{path}, row {number}, is no object. Write {{"file_name": ..., "text": ...}}.'
            )
        yield number, value


def _keyed(content: Any) -> list[Any]:
    """The rows of `{"x.png": "text"}`, or of kohya's `{"x": {"caption": ..., "tags": ...}}`."""
    if not isinstance(content, dict) or matching(content, None, IMAGE):
        return [content]
    rows = []
    for name, value in content.items():
        row = value if isinstance(value, dict) else {"text": value}
        if "tags" in row and not any(row[column] for column in matching(row, None, CAPTION)):
            tags = row["tags"]
            row["caption"] = ", ".join(map(str, tags)) if isinstance(tags, list) else tags
        rows.append({"file_name": name, **row})
    # Any other object, such as a set's description, stays whole, so its columns can be listed.
    is_keyed = (
        re.search(delimited.IMAGE_NAME, " ".join(content))
        or len(set(map(type, content.values()))) == 1
    )
    return rows if is_keyed else [content]
