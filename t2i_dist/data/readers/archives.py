"""Zips and tars, read in place. No file is ever created under a member's name.

What cannot be read at random, such as a compressed tar, is copied to one nameless scratch file.
"""

import contextlib
import io
import os
import posixpath
import shutil
import tarfile
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal, cast

from t2i_dist.data.readers.files import File, Member, incomplete, is_hidden, reading, size_of
from t2i_dist.errors import UserError

TARS = (".tar", ".tgz", *(f".tar.{kind}" for kind in tarfile.TarFile.OPEN_METH if kind != "tar"))
ARCHIVES = (".zip", *TARS)
MAX_MEMBERS = 5_000_000
# Pictures hardly compress, so an archive that grows this much holds something else.
MAX_GROWTH, ALWAYS_ALLOWED = 100, 256 << 20
ZIP_DAMAGE = (ValueError, NotImplementedError, OverflowError)


def check_limits(archive: File, packed: int, unpacked: int, members: int) -> None:
    if members > MAX_MEMBERS:
        problem = f"holds more than {MAX_MEMBERS:,} files"
    elif unpacked > (limit := max(ALWAYS_ALLOWED, MAX_GROWTH * packed)):
        problem = f"unpacks to more than {limit >> 20:,} MiB, over {MAX_GROWTH} times its size"
    else:
        return
    raise UserError(f"{archive} {problem}. If you trust it, extract it and give the folder.")


class Scratch:
    """An append-only file that has no name, so nothing is left behind when the process ends."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.file: IO[bytes] | None = None

    def copy(self, stream: IO[bytes], archive: File, name: str) -> "Span":
        if self.file is None:
            self.file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            weakref.finalize(self, self.file.close)
        start = self.file.tell()
        shutil.copyfileobj(stream, self.file)
        self.file.flush()
        return Span(archive, name, self.file.tell() - start, self, start)

    def descriptor(self) -> int:
        return os.dup(cast(IO[bytes], self.file).fileno())


class _Window(io.RawIOBase):
    """Part of a file, as a file. It keeps its own position, so threads can share the whole."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self.descriptor, self.start, self.size, self.position = descriptor, start, size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.size:
            return 0
        wanted = memoryview(buffer)[: self.size - self.position]
        count = os.preadv(self.descriptor, [wanted], self.start + self.position)
        self.position += count
        return count

    def close(self) -> None:
        if not self.closed:
            os.close(self.descriptor)
        super().close()


class Span(Member):
    """A member whose bytes lie uncompressed in a file, and so can be read at random."""

    __slots__ = ("holder", "start")

    def __init__(
        self, archive: File, name: str, size: int, holder: Path | Scratch, start: int
    ) -> None:
        super().__init__(archive, name, size)
        self.holder, self.start = holder, start

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        holder = self.holder
        own = os.open(holder, os.O_RDONLY) if isinstance(holder, Path) else holder.descriptor()
        return io.BufferedReader(_Window(own, self.start, self.size))


class _Zipped(Member):
    __slots__ = ("info", "zip")

    def __init__(self, archive: File, opened: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
        super().__init__(archive, _tidy(info.filename), info.file_size)
        self.zip, self.info = opened, info

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        try:
            return self.zip.open(self.info)
        except ZIP_DAMAGE as error:
            raise zipfile.BadZipFile from error


def seekable(file: File, scratch: Scratch) -> Path | Span:
    if isinstance(file, Path | Span):
        return file
    with reading(file), file.open("rb") as stream:
        return scratch.copy(stream, file.archive, file.name)


def members(archive: Path | Span, name: str, scratch: Scratch) -> Iterator[Member]:
    """The files of a zip or a tar called `name`, except for hidden ones."""
    found = _zipped(archive) if name.lower().endswith(".zip") else _tarred(archive, scratch)
    return (member for member in found if not any(map(is_hidden, member.name.split("/"))))


def _tidy(name: str) -> str:
    """A relative name that stays below the archive, whatever the header says."""
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _zipped(archive: Path | Span) -> Iterator[Member]:
    source = archive if isinstance(archive, Path) else archive.open("rb")
    with reading(archive, *ZIP_DAMAGE):
        try:  # macOS writes names in UTF-8 without saying so
            opened = zipfile.ZipFile(source, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            opened = zipfile.ZipFile(source)
    infos = [info for info in opened.infolist() if _tidy(info.filename) and not info.is_dir()]
    check_limits(archive, size_of(archive), sum(info.file_size for info in infos), len(infos))
    readable = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
    if any(info.flag_bits & 1 or info.compress_type not in readable for info in infos):
        raise UserError(f"{archive} has a password, or an unusual compression. Extract it first.")
    return (_Zipped(archive, opened, info) for info in infos)


@contextlib.contextmanager
def open_tar(archive: File) -> Iterator[tarfile.TarFile]:
    with (
        reading(archive, tarfile.TarError, OverflowError),
        archive.open("rb") as file,
        tarfile.open(fileobj=file) as tar,
    ):
        yield tar


def tar_headers(archive: File, tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Each header, checked against the limits before the member's bytes are unpacked."""
    packed, unpacked, count = size_of(archive), 0, 0
    while header := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
        unpacked, count = unpacked + header.size, count + 1
        check_limits(archive, packed, max(unpacked, tar.offset), count)
        yield header
    # tarfile takes a cut or a damaged header for the end, where only zeros may follow.
    stream, padding = cast(IO[bytes], tar.fileobj), 0
    while block := stream.read(1 << 16):
        padding += len(block)
        check_limits(archive, packed, padding, count)
        if block.strip(b"\0"):
            raise incomplete(archive)
    if not count or not padding:
        raise incomplete(archive)


def _tarred(archive: Path | Span, scratch: Scratch) -> Iterator[Member]:
    holder, start = (archive, 0) if isinstance(archive, Path) else (archive.holder, archive.start)
    spans: dict[str, Span] = {}
    links: dict[str, str] = {}
    with open_tar(archive) as tar:
        is_plain = isinstance(tar.fileobj, io.BufferedReader)
        for header in tar_headers(archive, tar):
            name = _tidy(header.name)
            if header.islnk() or header.issym():
                folder = posixpath.dirname(name) if header.issym() else ""
                links[name] = _tidy(posixpath.join(folder, header.linkname))
            elif header.isfile() and is_plain and not header.issparse():
                spans[name] = Span(archive, name, header.size, holder, start + header.offset_data)
            elif header.isfile():
                spans[name] = scratch.copy(cast(IO[bytes], tar.extractfile(header)), archive, name)
    yield from spans.values()
    for name, target in links.items():
        span = spans.get(target) or Span(archive, name, 0, holder, 0)  # one that leaves is empty
        yield Span(archive, name, span.size, span.holder, span.start)
