"""What every reader is given, and what it returns."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from t2i_dist.errors import UserError

MISSING = "image file is missing"


class Mismatch(UserError):
    """Files only looked like a layout. It is shown unless another layout fits."""


@dataclass(frozen=True)
class Options:
    """The user's flags. An empty caption or label column means: use none."""

    classes: tuple[str, ...]
    image_column: str | None
    caption_column: str | None
    label_column: str | None

    @property
    def names_columns(self) -> bool:
        return bool(self.image_column or self.caption_column or self.label_column)

    def refuse_columns(self, layout: str) -> None:
        if self.names_columns:
            raise Mismatch(f"Found {layout}, which have no columns. Leave out the --*-column flag.")


@dataclass(frozen=True)
class Record:
    """One sample. An array is uint8 [H, W]; with a `fault`, the image may be empty bytes."""

    name: str
    image: Path | bytes | np.ndarray
    captions: tuple[str, ...]
    label: int | None
    split: str | None
    fault: str | None = None


def record(
    name: str,
    image: Path | bytes | None,
    captions: Iterable[str],
    label: int | None,
    split: str | None,
    fault: str | None = None,
) -> Record:
    """A record with tidy captions, and with the faults that any layout can have."""
    kept = tuple(dict.fromkeys(filter(None, (_writable(text).strip() for text in captions))))
    if image is None:
        fault = fault or MISSING
    if not kept and label is None:
        fault = fault or "no caption"
    return Record(_writable(name), image or b"", kept, label, split, fault)


def _writable(text: str) -> str:
    """JSON escapes and file names can hold lone surrogates, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()


@dataclass(frozen=True)
class Source:
    """A recognised set. `files` are those that it reads, relative to `root`."""

    layout: str
    classes: tuple[str, ...]
    count: int | None
    root: Path
    files: Collection[str] = field(repr=False)
    read: Callable[[], Iterator[Record]] = field(repr=False)

    def records(self) -> Iterator[Record]:
        """All samples, read lazily, in the same order on every call and file system."""
        return self.read()

    def signature(self) -> str:
        """A hash that changes when a file is added, removed or written."""
        digest = hashlib.sha256()
        for name in self.files:
            try:
                status = (self.root / name).stat()
                state = f"{status.st_size} {status.st_mtime_ns}"
            except OSError:
                state = "missing"
            digest.update(os.fsencode(f"{name}\0{state}\0"))
        return digest.hexdigest()
