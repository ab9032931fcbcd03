"""Finding a source's files, and reading those that are text."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from t2i_dist.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm"),
    # Not decoded, but listed so that they are reported as skipped rather than overlooked.
    *(".heic", ".heif", ".jxl"),
)
CAPTION_SUFFIXES = (".txt", ".caption")

# Numbers keep their spelling, since a caption is text. NaN is how pandas writes an empty cell.
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


class Listing:
    """A source's files, as sorted names relative to `root`: strings are far smaller than paths."""

    def __init__(self, path: Path, ignore: Sequence[Path]) -> None:
        with reading(path):
            path.stat()
        self.ignore = ignore
        self.single = not path.is_dir()
        self.root = path.absolute().parent if self.single else path.absolute()
        self.names = [path.name] if self.single else sorted(self._walk(self.root.resolve()))

    def named(self, *suffixes: str) -> list[str]:
        return [name for name in self.names if name.lower().endswith(suffixes)]

    @cached_property
    def images(self) -> list[str]:
        return self.named(*IMAGE_SUFFIXES)

    @cached_property
    def caption_files(self) -> dict[str, list[str]]:
        """For each image that has any: `x.txt`, `x.caption` or `x.png.txt` beside `x.png`."""
        texts: dict[str, list[str]] = {}
        for name in self.named(*CAPTION_SUFFIXES):
            texts.setdefault(stem(name), []).append(name)
        pairs = ((image, texts.get(image) or texts.get(stem(image))) for image in self.images)
        return {image: names for image, names in pairs if names}

    def _walk(self, folder: Path, prefix: str = "", above: Sequence[Path] = ()) -> Iterator[str]:
        with reading(folder), os.scandir(folder) as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    continue
                if not entry.is_dir():
                    yield prefix + entry.name
                    continue
                child, trail = Path(entry).resolve(), (*above, folder)
                if child not in trail and not self._is_output(child):  # Links can form loops.
                    yield from self._walk(child, f"{prefix}{entry.name}/", trail)

    def _is_output(self, folder: Path) -> bool:
        """The shards of an earlier `prepare` would otherwise be taken for the source."""
        prepared = (folder / "manifest.json").exists() and any(folder.glob("train/*.tar"))
        return prepared or any(folder == path.resolve() for path in self.ignore)


def is_hidden(part: str) -> bool:
    return part == "__MACOSX" or (part.startswith(".") and part not in (".", ".."))


def stem(name: str) -> str:
    """Only the last suffix goes, so that `a.v1.jpg` and `a.v2.jpg` stay apart."""
    return name.rpartition(".")[0]


def base_name(name: str) -> str:
    return name.rpartition("/")[2]


def incomplete(path: Path) -> UserError:
    return UserError(f"{path} is incomplete or damaged. Download or copy it again.")


@contextlib.contextmanager
def reading(path: Path, *damage: type[Exception]) -> Iterator[None]:
    """Name the file when it cannot be read. The errors in `damage` mean that it is incomplete."""
    failures: tuple[type[Exception], ...] = (OSError, *damage)
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{path} does not exist. Check the path.") from error
    except failures as error:
        if reason := getattr(error, "strerror", None):
            raise UserError(f"Cannot read {path}: {reason}.") from error
        raise incomplete(path) from error


def read_text(path: Path) -> str:
    """The file's text, in which every line ends with a plain line feed."""
    try:
        with reading(path):
            text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"{path} holds NUL bytes, as UTF-16 does. Save it as UTF-8, without them.")
    return text


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return JSON.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}, is incomplete or not valid JSON "
            f"({error.msg}). Correct it, or copy the file again."
        ) from error
