"""Finding a source's files. An archive that has been opened is one more folder."""

import hashlib
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from t2i_dist.data.readers import archives, pairing
from t2i_dist.data.readers.archives import Span
from t2i_dist.data.readers.files import (
    CAPTION_SUFFIXES,
    IMAGE_SUFFIXES,
    File,
    Member,
    folder_of,
    is_hidden,
    on_disk,
    reading,
    size_of,
)

MAX_NESTING = 2  # a zip of zips, and no deeper


class Listing:
    """A source's files, as sorted names relative to `root`: strings are far smaller than paths."""

    def __init__(self, path: Path, ignore: Sequence[Path], scratch: Path | None = None) -> None:
        with reading(path):
            path.stat()
        self.ignore, self.scratch = ignore, archives.Scratch(scratch)
        self.single = not path.is_dir()
        self.root = path.absolute().parent if self.single else path.absolute()
        self.names = [path.name] if self.single else sorted(self._walk(self.root.resolve()))
        self.members: dict[str, Member] = {}
        self.opened: list[list[str]] = []  # the archives' names, for each level of nesting

    def named(self, *suffixes: str) -> list[str]:
        return [name for name in self.names if name.lower().endswith(suffixes)]

    @cached_property
    def images(self) -> list[str]:
        return self.named(*IMAGE_SUFFIXES)

    @cached_property
    def caption_files(self) -> dict[str, list[str]]:
        """The text files of each image that has any."""
        return pairing.companions(self.images, self.named(*CAPTION_SUFFIXES))

    @property
    def archives(self) -> list[str]:
        """Those that `open_archives` would open."""
        return self.named(*archives.ARCHIVES) if len(self.opened) < MAX_NESTING else []

    def file(self, name: str) -> File:
        return self.members.get(name) or self.root / name

    def seekable(self, name: str) -> Path | Span:
        """`file`, for a reader that jumps about in it."""
        file = archives.seekable(self.file(name), self.scratch)
        if isinstance(file, Member):
            self.members[name] = file
        return file

    def exists(self, name: str) -> bool:
        # Unlike Path.is_file, os.path takes any text, such as a caption too long to be a name.
        return name in self.members or os.path.isfile(self.root / name)  # noqa: PTH113

    def size(self, name: str) -> int:
        return size_of(self.file(name)) if self.exists(name) else 0

    def open_archives(self) -> None:
        """Each becomes a folder of its name, but a lone one opens where it lies, as unzip's does.

        A loose file hides a member of the same name.
        """
        opening, names = self.archives, set(self.names)
        is_lone = len(opening) == 1 and not self.images
        unpacked = 0
        for name in opening:
            suffix = next(filter(name.lower().endswith, archives.ARCHIVES))
            folder = folder_of(name) if is_lone else name[: -len(suffix)]
            archive = self.seekable(name)
            for member in archives.members(archive, name, self.scratch):
                if (inner := posixpath.join(folder, member.name)) not in names:
                    self.members[inner] = member
                    unpacked += member.size
            # The limits also hold for the whole, or nesting would multiply them.
            outer = on_disk(archive)
            archives.check_limits(outer, self._packed, unpacked, len(self.members))
        self.opened.append(opening)
        self.names = sorted(names.union(self.members).difference(*self.opened))
        self.single = False
        for cached in ("images", "caption_files"):
            vars(self).pop(cached, None)

    def signature(self, names: Iterable[str]) -> str:
        """A hash that changes when one of these files is added, removed or written."""
        digest = hashlib.sha256()
        for name in names:
            try:
                status = on_disk(self.file(name)).stat()
                state = f"{status.st_size} {status.st_mtime_ns}"
            except (OSError, ValueError):
                state = "missing"
            digest.update(os.fsencode(f"{name}\0{state}\0"))
        return digest.hexdigest()

    @cached_property
    def _packed(self) -> int:
        return sum(map(self.size, self.archives))

    def _walk(self, folder: Path, prefix: str = "", above: Sequence[Path] = ()) -> Iterator[str]:
        with reading(folder), os.scandir(folder) as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    continue
                # os.path, unlike the entry, takes a link to itself for a link to nothing.
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                    child, trail = Path(entry).resolve(), (*above, folder)
                    if child not in trail and not self._is_output(child):  # Links can form loops.
                        yield from self._walk(child, f"{prefix}{entry.name}/", trail)
                elif entry.is_symlink() or entry.is_file():  # Reading a pipe would never end.
                    yield prefix + entry.name

    def _is_output(self, folder: Path) -> bool:
        """The shards of an earlier `prepare` would otherwise be taken for the source."""
        prepared = (folder / "manifest.json").exists() and any(folder.glob("train/*.tar"))
        return prepared or any(folder == path.resolve() for path in self.ignore)
