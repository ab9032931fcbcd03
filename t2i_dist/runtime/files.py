"""Files that appear whole or not at all, survive a power cut, and can be checked later."""

import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

from t2i_dist.errors import UserError

DRAFTS = f".*.{'[0-9a-f]' * 8}.draft"  # what `draft_of` makes


class Seal(TypedDict):
    """A file's size and checksum, as a manifest records them."""

    bytes: int
    sha256: str


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "t2i-dist"


def sync(path: Path) -> None:
    """Push a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(draft: Path, path: Path) -> None:
    """Give a finished file or folder its real name."""
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def draft_of(path: Path) -> Path:
    """A hidden name beside `path` that no other writer has."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")


def write(path: Path, content: bytes | Iterable[bytes | memoryview]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path)
    try:
        with draft.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        commit(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    write(path, json.dumps(value, indent=indent).encode() + b"\n")


def fingerprint(value: Any) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_checked_json(path: Path, value: dict[str, Any]) -> None:
    """With a hash of its own, under `sha256`."""
    write_json(path, {**value, "sha256": fingerprint(value)})


def read_checked_json(path: Path) -> dict[str, Any]:
    """What `write_checked_json` wrote. Raises ValueError, with the reason, for anything else."""
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        value = json.loads(path.read_bytes())
        if value.pop("sha256") == fingerprint(value):
            return value
    raise ValueError(f"{path} is damaged")


def seal(path: Path) -> Seal:
    with path.open("rb") as file:
        return Seal(
            bytes=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest()
        )


def damage(path: Path, expected: Seal, *, read: bool) -> str | None:
    """How a file differs from its seal, if it does. Without `read`, only its size is checked."""
    if not path.is_file():
        return f"{path} is missing"
    if (size := path.stat().st_size) != expected["bytes"]:
        state = "incomplete" if size < expected["bytes"] else "too long"
        return f"{path} is {state} ({size:,} of {expected['bytes']:,} bytes)"
    if read and seal(path) != expected:
        return f"{path} is damaged (its hash has changed)"
    return None


@contextmanager
def lock(path: Path, *, busy: str | None = None) -> Iterator[None]:
    """Hold `path` against other processes; the kernel lets go when this one dies.

    If another holds it, wait, or with `busy` fail with that message. The holder may delete `path`.
    """
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            try:
                # Unlike flock's, this lock is not inherited by forked children that outlive us.
                fcntl.lockf(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
            except (BlockingIOError, PermissionError):
                raise UserError(busy) from None
            if path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno())):
                yield
                return
