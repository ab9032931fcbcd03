"""WebDataset tars, in which the members that share a name make a sample. None is extracted."""

import contextlib
import io
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from t2i_dist.data.readers.columns import CAPTION, LABEL, as_text, matching
from t2i_dist.data.readers.files import (
    IMAGE_SUFFIXES,
    JSON,
    Listing,
    incomplete,
    is_hidden,
    parse_json,
    read_text,
    reading,
)
from t2i_dist.data.readers.labels import Labels
from t2i_dist.data.readers.source import Mismatch, Options, Record, Source, record
from t2i_dist.data.readers.splits import default_split, file_split, folder_split, settle

END = bytes(2 * tarfile.BLOCKSIZE)
TEXT_FIELDS = ("txt", "caption", "text", "cls", "label", "json")


@dataclass(slots=True)
class _Sample:
    """All but the image's bytes, of which `span` gives the offset and size."""

    key: str
    span: tuple[int, int] | None
    captions: tuple[str, ...] = ()
    label: str = ""
    fault: str | None = None


def read(listing: Listing, options: Options) -> Source | None:
    root, names = listing.root, listing.named(".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
    if not names:
        return None
    for name in names:
        _check_end(root / name)
    first = _index(root / names[0], options)
    seen = {sample.label for sample in first}
    classes = options.classes or _prepared_classes(root)
    if any(seen) and not classes:
        seen.update(sample.label for name in names[1:] for sample in _index(root / name, options))
    labels = Labels(seen, classes)
    inner = (folder_split(sample.key) for sample in first)
    default = default_split([*map(file_split, names), *inner])

    def records() -> Iterator[Record]:
        for name in names:
            own_split = file_split(name)
            samples = first if name == names[0] else _index(root / name, options)
            with _open(root / name) as (_, stream):
                for sample in samples:
                    image = _bytes_at(stream, *sample.span) if sample.span else None
                    label = labels.index(sample.label)
                    split = settle(own_split or folder_split(sample.key), default)
                    where = f"{name}:{sample.key}"
                    yield record(where, image, sample.captions, label, split, sample.fault)

    count = len(first) if len(names) == 1 else None
    return Source("WebDataset tars", labels.names, count, root, names, records)


def _prepared_classes(root: Path) -> tuple[str, ...]:
    """The class names that `prepare` leaves above its train/ and test/."""
    for path in (root / "manifest.json", root.parent / "manifest.json"):
        if path.is_file() and (path.parent == root or root.name in ("train", "test")):
            manifest = parse_json(read_text(path), path)
            if isinstance(manifest, dict) and isinstance(manifest.get("classes"), list):
                return tuple(map(str, manifest["classes"]))
    return ()


def _check_end(path: Path) -> None:
    """Find a cut tar before any work is done. A compressed one shows it only when read."""
    with reading(path), path.open("rb") as file:
        size = file.seek(0, io.SEEK_END)
        is_plain = _bytes_at(file, 257, 5) == b"ustar"
        if not size or (is_plain and _bytes_at(file, max(0, size - len(END)), len(END)) != END):
            raise incomplete(path)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[tuple[tarfile.TarFile, IO[bytes]]]:
    damage = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
    with reading(path, *damage), tarfile.open(path) as tar:
        yield tar, cast(IO[bytes], tar.fileobj)


def _bytes_at(stream: IO[bytes], offset: int, size: int) -> bytes:
    stream.seek(offset)
    return stream.read(size)


def _index(path: Path, options: Options) -> list[_Sample]:
    """Pair the members in any order. Sorted by offset, a compressed tar need never rewind."""
    samples, found = [], dict[str, None]()
    image_column = (options.image_column or "").lower().lstrip(".")
    pictures = (f".{image_column}",) if image_column else IMAGE_SUFFIXES
    for name, members in _groups(path, options):
        spans = [span for field, (span, _) in members.items() if f".{field}" in pictures]
        captions: tuple[str, ...] = ()
        label, fault = "", None
        found.update(dict.fromkeys(members))
        try:
            fields = _fields({f: data for f, (_, data) in members.items() if data is not None})
            found.update(dict.fromkeys(fields))
            captions, label = _words(fields, options)
        except UnicodeDecodeError:
            fault = "its text is not saved as UTF-8"
        except ValueError:
            fault = "its .json is not valid"
        samples += [_Sample(name, span, captions, label, fault) for span in spans]
        if not spans and (captions or label):
            samples.append(_Sample(name, None, captions, label))
    flags = filter(None, (options.caption_column, options.label_column))
    absent = [flag for flag in flags if not matching(found, flag.lstrip("."), ())]
    if absent or not any(s.span and (any(s.captions) or s.label) for s in samples):
        what = f"field {absent[0]!r}" if absent else "image with a caption or label of its name"
        raise Mismatch(
            f"{path} has no {what}. Its fields are: {', '.join(list(found)[:30])}.\nName them with "
            "--image-column and --caption-column, or extract it if it is a packed folder."
        )
    return sorted(samples, key=lambda sample: sample.span or (0, 0))


_Members = dict[str, tuple[tuple[int, int], bytes | None]]


def _groups(path: Path, options: Options) -> list[tuple[str, _Members]]:
    """Each key's members by field: where they lie and, if they are text, their bytes."""
    flags = (options.image_column, options.caption_column, options.label_column)
    named = [(flag or "").lower().lstrip(".") for flag in flags]
    groups, newest = [], dict[str, _Members]()
    with _open(path) as (tar, stream):
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            name = member.name.removeprefix("./")
            if not member.isfile() or any(map(is_hidden, name.split("/"))):
                continue
            # A key ends at the last dot, unless a flag names a longer field, as in `0.left.png`.
            dotted = (field for field in named if field and name.lower().endswith(f".{field}"))
            field = next(dotted, name.rpartition(".")[2].lower())
            name = name[: -len(field) - 1]
            if name not in newest or field in newest[name]:
                newest[name] = {}
                groups.append((name, newest[name]))
            span = (member.offset_data, member.size)
            is_text = field in TEXT_FIELDS or field in named[1:]
            newest[name][field] = (span, _bytes_at(stream, *span) if is_text else None)
        # tarfile takes a cut or a damaged header for the end, where only zeros may follow.
        rest = [any(block) for block in iter(lambda: stream.read(1 << 16), b"")]
        if not groups or not rest or any(rest):
            raise incomplete(path)
    return groups


def _fields(texts: dict[str, bytes]) -> dict[str, Any]:
    """The text members, and the keys of the .json member, as one row."""
    decoded = {field: data.decode("utf-8-sig").strip() for field, data in texts.items()}
    extra = JSON.decode(decoded.pop("json", "") or "{}")
    fields = dict(extra) if isinstance(extra, dict) else {}
    for field, text in decoded.items():
        # One caption a line, unless the .json shows that the line breaks are part of a caption.
        is_whole = text == as_text(fields.get("caption")) or field in ("cls", "label")
        fields[field] = text if is_whole or "\n" not in text else text.split("\n")
    return fields


def _words(fields: dict[str, Any], options: Options) -> tuple[tuple[str, ...], str]:
    """A sample's captions and label."""

    def values(flag: str | None, patterns: tuple[str, ...]) -> list[str]:
        cells = (fields[name] for name in matching(fields, flag and flag.lstrip("."), patterns))
        return [as_text(v) or "" for c in cells for v in (c if isinstance(c, list) else [c])]

    labels = values(options.label_column, ("cls", *LABEL))
    captions = values(options.caption_column, ("txt", *CAPTION))
    return tuple(captions), labels[0] if len(labels) == 1 else ""
