"""From the text of a caption file, or of a tar's member, to captions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from t2i_dist.data.readers.columns import as_text, matching
from t2i_dist.data.readers.files import JSON
from t2i_dist.data.readers.source import Lines

MAX_TEXT_BYTES = 1 << 20  # a larger caption file is not read at all
MOST_LINES = 20  # on average. The richest sets have ten captions an image
BAD_JSON = "its .json is not valid"


def split_text(text: str, lines: Lines | None) -> list[str]:
    """A caption a line, but paragraphs with blank lines between them are one caption."""
    every = [line.strip() for line in text.strip().split("\n")]
    filled = list(filter(None, every))
    if lines == "joined" or (lines is None and len(filled) < len(every)):
        return [" ".join(filled)] if filled else []
    return filled[:1] if lines == "first" else filled


def is_boxes(text: str) -> bool:
    """Object detection sets keep `x.txt` for `x.png` too, with a class and a box on each line."""
    return bool(re.match(r"\s*\d+( +[01]\.\d+){4}", text))


def doubt(files: Iterable[tuple[str, Sequence[str]]], lines: Lines | None) -> str | None:
    """A question for the user, if the files' lines may be translations, notes or wrapped prose."""
    count, total = 0, 0
    example: tuple[str, Sequence[str]] = ("", ())
    for name, captions in files:
        count, total = count + bool(captions), total + len(captions)
        if len(example[1]) <= MOST_LINES < len(captions):
            example = name, captions
    if lines or total <= MOST_LINES * count:
        return None
    shown = ", ".join(repr(caption[:50]) for caption in example[1][:4])
    return (
        f"The caption files have {total / count:.0f} lines each, on average. Those of "
        f"{example[0]} begin: {shown}.\nAdd `--lines first` to keep only each file's first line, "
        "`--lines all` if every line is a caption, or `--lines joined` if all make one."
    )


def json_fields(text: str) -> dict[str, Any]:
    """The keys of an image's own .json. Raises ValueError if that is not JSON."""
    try:
        fields = JSON.decode(text.strip() or "{}")
    except RecursionError:
        raise ValueError from None
    return fields if isinstance(fields, dict) else {}


def values(fields: Mapping[str, Any], flag: str | None, patterns: Sequence[str]) -> list[str]:
    """The texts in the fields that a flag names, or else that fit the patterns."""
    cells = (fields[name] for name in matching(fields, flag and flag.lstrip("."), patterns))
    return [as_text(v) or "" for c in cells for v in (c if isinstance(c, list) else [c])]
