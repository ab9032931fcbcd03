"""Entries in the user's cache folder. Each ends in its hash, and a damaged one counts as absent."""

import hashlib
from contextlib import suppress
from pathlib import Path

from t2i_dist.runtime import files

HASH_BYTES = 32


def store(path: Path, content: bytes) -> None:
    with suppress(OSError):  # a read-only home folder only costs time
        files.write(path, content + hashlib.sha256(content).digest())


def recall(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            content = file.read(max(0, path.stat().st_size - HASH_BYTES))
            return content if hashlib.sha256(content).digest() == file.read() else None
    except OSError:
        return None
