"""What every reader is given, and what it returns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from t2i_dist.data.readers.files import File
from t2i_dist.data.readers.listing import Listing
from t2i_dist.errors import UserError
from t2i_dist.text.features import MAX_CHARACTERS

MISSING = "image file is missing"
NO_CAPTION = "no caption"
TOO_LONG = f"a caption is over {MAX_CHARACTERS:,} characters"
MASK = "a mask of another image"

type Lines = Literal["first", "all", "joined"]
type Picture = File | bytes | np.ndarray
"""An image file, its bytes, or its pixels as uint8 [H, W] or [H, W, C]."""


class NotFound(UserError):
    """The images or their captions are not there. They may be in an archive."""


class Mismatch(NotFound):
    """Files only looked like a layout. It is shown unless another layout fits."""


@dataclass(frozen=True)
class Options:
    """The user's flags. An empty caption or label column means: use none."""

    classes: tuple[str, ...]
    image_column: str | None
    caption_column: str | None
    label_column: str | None
    lines: Lines | None
    needs_text: bool  # false with --caption, which replaces captions and labels

    @property
    def names_columns(self) -> bool:
        return bool(self.image_column or self.caption_column or self.label_column)

    def refuse_columns(self, layout: str) -> None:
        if self.names_columns:
            raise Mismatch(f"Found {layout}, which have no columns. Leave out the --*-column flag.")


class Record(NamedTuple):
    """One sample. With a `fault`, the image may be empty bytes."""

    name: str
    image: Picture
    captions: tuple[str, ...]
    label: int | None
    split: str | None
    fault: str | None = None
    from_folder: bool = False  # it had no caption, and took its folder's name
    place: tuple[int, int] | None = (
        None  # in a tar that can be read in place: its number, the offset
    )


def record(
    name: str,
    image: Picture | None,
    captions: Iterable[str],
    label: int | None,
    split: str | None,
    fault: str | None = None,
) -> Record:
    """A record with tidy captions, and with the faults that any layout can have."""
    kept = tuple(dict.fromkeys(filter(None, (writable(text).strip() for text in captions))))
    if image is None:
        fault = fault or MISSING
    if any(len(caption) > MAX_CHARACTERS for caption in kept):
        kept, fault = (), fault or TOO_LONG
    if not kept and label is None:
        fault = fault or NO_CAPTION
    return Record(writable(name), b"" if image is None else image, kept, label, split, fault)


def writable(text: str) -> str:
    """JSON escapes and file names can hold lone surrogates, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()


@dataclass(frozen=True)
class Source:
    """A recognised set. `files` are the names in `listing` that it reads."""

    layout: str
    classes: tuple[str, ...]
    count: int | None
    listing: Listing = field(repr=False)
    files: Sequence[str] = field(repr=False)
    read: Callable[..., Iterator[Record]] = field(repr=False)  # takes a piece, if there are any
    has_lines: bool = False  # its captions come from text files, so --lines applies
    doubt: str | None = None  # what the user must settle before these captions are trained on
    pieces: int = 0  # files that can each be read alone, and that hold the records in order
    plain_tars: Sequence[Path] = field(default=(), repr=False)  # if it is nothing else

    def piece(self, number: int) -> Iterator[Record]:
        """A source without pieces is all piece 0."""
        return self.read(number) if self.pieces else self.read()

    def records(self) -> Iterator[Record]:
        """All samples, read lazily, in the same order on every call and file system."""
        return chain.from_iterable(map(self.piece, range(self.pieces or 1)))

    def signature(self) -> str:
        return self.listing.signature(self.files)
