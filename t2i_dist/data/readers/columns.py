"""Choosing the image, caption and label among a table's columns, and reading their cells."""

import functools
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from t2i_dist.data.readers.files import File
from t2i_dist.data.readers.source import Mismatch, Options
from t2i_dist.errors import UserError

Row = Mapping[str, Any]

# Patterns for the `key` of a column, the likeliest first.
IMAGE = (
    "filename",
    "filepath",
    "(image|img)(file)?(path|name)?",
    "path|file",
    "(image|img|photo)id",
    "id",
)
CAPTION = (r"(text|caption|prompt)s?\d*", "txt|sentences?|comment|description|alttext", "title")
LABEL = ("labels?", "cls|class|(class|label)name|category|finelabel")


@functools.lru_cache(maxsize=1024)
def key(column: str) -> str:
    """`File Name`, `file_name` and `filename` are one column."""
    return re.sub(r"[\s_-]", "", column).casefold()


def matching(found: Iterable[str], flag: str | None, patterns: Sequence[str]) -> list[str]:
    """The columns that the flag names or, without one, that fit the first pattern that any fit."""
    found = [name for name in found if name]
    if flag is not None:
        return [flag] if flag in found else [name for name in found if key(name) == key(flag)]
    fits = ([name for name in found if re.fullmatch(pattern, key(name))] for pattern in patterns)
    return next(filter(None, fits), [])


@dataclass(frozen=True)
class Columns:
    path: File
    image: str
    captions: tuple[str, ...]
    label: str | None
    split: str | None
    is_by_id: bool  # the image column is only a guess, such as `id`

    @classmethod
    def choose(
        cls, path: File, found: Sequence[str], options: Options, pictures: Sequence[str] = ()
    ) -> "Columns":
        """`pictures` are the columns whose type shows that they hold images."""
        listed = f"Its columns are: {', '.join(repr(name[:40]) for name in found[:30])}."

        def pick(role: str, flag: str | None, patterns: Sequence[str]) -> list[str]:
            names = matching(found, flag, patterns)
            if role == "image" and flag is None and pictures:
                names = matching(pictures, None, patterns) or list(pictures)
            if not names and (flag or role == "image"):
                what = f"column {flag!r}" if flag else "image column"
                raise Mismatch(f"{path} has no {what}. {listed}\nName one with --{role}-column.")
            # caption_0, caption_1, ... belong together; `text` and `caption` may not.
            series = role == "caption" and len({key(n).rstrip("0123456789") for n in names}) == 1
            if len(names) > (len(set(names)) if series else 1):
                raise UserError(
                    f"{path} has several {role} columns: {', '.join(names)}. "
                    f"Keep one, or choose with --{role}-column."
                )
            return names

        (image,) = pick("image", options.image_column, IMAGE)
        split = next(iter(matching(found, "split", ())), None)
        is_by_id = not options.image_column and not pictures and key(image).endswith("id")
        if not options.needs_text:
            return cls(path, image, (), None, split, is_by_id)
        captions = pick("caption", options.caption_column, CAPTION)
        labels = pick("label", options.label_column, LABEL)
        if options.label_column is None:
            labels = [name for name in labels if name not in captions]
        if not captions and not labels:
            raise Mismatch(
                f"{path} has no caption column (text, caption, title) or label column. {listed}\n"
                "Name one with --caption-column or --label-column, or give one text with --caption."
            )
        return cls(path, image, tuple(captions), next(iter(labels), None), split, is_by_id)

    def captions_of(self, row: Row) -> list[str]:
        cells = ((column, row.get(column)) for column in self.captions)
        return [
            self._text(value, column)
            for column, cell in cells
            for value in (cell if isinstance(cell, list) else [cell])
        ]

    def text_of(self, row: Row, column: str | None) -> str:
        return self._text(row.get(column), column) if column else ""

    def _text(self, value: object, column: str) -> str:
        if (text := as_text(value)) is None:
            raise UserError(
                f"The column {column!r} of {self.path} holds {reprlib.repr(value)[:40]}, not one "
                "text or number.\nChoose another with a --*-column flag; --label-column '' uses no "
                "labels."
            )
        return text


def as_text(value: object) -> str | None:
    """A cell as text, which is empty for a null or a NaN. None if it is no single value."""
    if isinstance(value, list | dict | bytes):
        return None
    return "" if value is None or value != value else str(value).strip()
