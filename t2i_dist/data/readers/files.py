"""Reading one of a source's files, whether it is loose or a member of an archive."""

import contextlib
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal

from t2i_dist.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif", ".jxl"),
)
CAPTION_SUFFIXES = (".txt", ".caption")
# What a decompressor raises for data that is cut or damaged.
DAMAGE: tuple[type[Exception], ...] = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
with contextlib.suppress(ImportError):  # a Python without it reads no .tar.zst
    from compression.zstd import ZstdError

    DAMAGE += (ZstdError,)

# Numbers keep their spelling, since a caption is text. NaN is how pandas writes an empty cell.
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


class Member:
    """A file in an archive, which is opened and named as a `Path` is."""

    __slots__ = ("archive", "name", "size")

    def __init__(self, archive: "File", name: str, size: int) -> None:
        self.archive, self.name, self.size = archive, name, size

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.archive}/{self.name}"


type File = Path | Member


def size_of(file: File) -> int:
    return file.size if isinstance(file, Member) else file.stat().st_size


def on_disk(file: File) -> Path:
    """The file itself, or the outermost archive that holds it."""
    return on_disk(file.archive) if isinstance(file, Member) else file


def is_hidden(part: str) -> bool:
    return part == "__MACOSX" or (part.startswith(".") and part not in (".", ".."))


def stem(name: str) -> str:
    """Only the last suffix goes, so that `a.v1.jpg` and `a.v2.jpg` stay apart."""
    return name.rpartition(".")[0]


def base_name(name: str) -> str:
    return name.rpartition("/")[2]


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def incomplete(file: File) -> UserError:
    return UserError(f"{file} is incomplete or damaged. Download or copy it again.")


@contextlib.contextmanager
def reading(file: File, *damage: type[Exception]) -> Iterator[None]:
    """Name the file when it cannot be read. The errors in `damage` mean that it is incomplete."""
    failures: tuple[type[Exception], ...] = (OSError, *DAMAGE, *damage)
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{file} does not exist. Check the path.") from error
    except failures as error:
        if reason := getattr(error, "strerror", None):
            raise UserError(f"Cannot read {file}: {reason}.") from error
        raise incomplete(file) from error


def read_start(file: File, size: int) -> bytes:
    with reading(file), file.open("rb") as stream:
        return stream.read(size)


def read_text(file: File) -> str:
    """The file's text, in which every line ends with a plain line feed."""
    try:
        with reading(file), io.TextIOWrapper(file.open("rb"), "utf-8-sig") as stream:
            text = stream.read()
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"{file} holds NUL bytes, as UTF-16 does. Save it as UTF-8, without them.")
    return text


def parse_json(text: str, file: File, first_line: int = 1) -> Any:
    try:
        return JSON.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {first_line + error.lineno - 1}, is incomplete or not valid JSON "
            f"({error.msg}). Correct it, or copy the file again."
        ) from error
    except RecursionError:
        raise UserError(
            f"{file}, line {first_line}, holds JSON that is nested too deeply."
        ) from None
