"""WebDataset tars, in which the members that share a name make a sample. They are streamed."""

import io
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from t2i_dist.data.readers import captions, pairing
from t2i_dist.data.readers.archives import TARS, open_tar, tar_headers
from t2i_dist.data.readers.columns import CAPTION, LABEL, as_text, matching
from t2i_dist.data.readers.files import (
    IMAGE_SUFFIXES,
    File,
    base_name,
    folder_of,
    incomplete,
    is_hidden,
    parse_json,
    read_text,
    reading,
)
from t2i_dist.data.readers.labels import Labels
from t2i_dist.data.readers.listing import Listing
from t2i_dist.data.readers.source import MASK, TOO_LONG, Options, Record, Source, record
from t2i_dist.data.readers.splits import default_split, file_split, folder_split, settle
from t2i_dist.errors import UserError

END = bytes(2 * tarfile.BLOCKSIZE)
TEXT_FIELDS = ("txt", "caption", "text", "cls", "label", "json")
MAX_IMAGE_BYTES = 256 << 20
MOST_PACKED_FOLDERS = 3  # one for each split. More tars than that are shards
HEADERS_LOOKED_AT = 200


@dataclass(slots=True)
class _Sample:
    """All but the image's bytes, of which `span` gives the offset and size."""

    key: str
    span: tuple[int, int] | None
    captions: tuple[str, ...] = ()
    label: str = ""
    fault: str | None = None


class _Member(NamedTuple):
    span: tuple[int, int]
    is_text: bool
    text: bytes | None  # None if it is too long to be read


class _NoSamples(UserError):
    """No image in the tar has another member of its name, so it may be a packed folder."""


def read(listing: Listing, options: Options) -> Source | None:
    names = listing.named(*TARS)
    if not names:
        return None
    tars = {name: listing.seekable(name) for name in names}
    plain = [tar for tar in tars.values() if _check_end(tar) and isinstance(tar, Path)]
    is_few = len(names) <= MOST_PACKED_FOLDERS
    if is_few and not options.names_columns and _is_packed_folder(tars[names[0]]):
        return None
    try:
        first = _index(tars[names[0]], options)
    except _NoSamples:
        return None
    seen = {sample.label for sample in first}
    classes = options.classes or _prepared_classes(listing.root)
    if any(seen) and not classes:
        seen.update(sample.label for name in names[1:] for sample in _index(tars[name], options))
    labels = Labels(seen, classes)
    inner = (folder_split(sample.key) for sample in first)
    default = default_split([*map(file_split, names), *inner])

    def records(number: int) -> Iterator[Record]:
        name = names[number]
        own_split, samples = file_split(name), _index(tars[name], options) if number else first
        with open_tar(tars[name]) as tar:
            for sample in samples:
                span = sample.span
                image = _bytes_at(cast(IO[bytes], tar.fileobj), *span) if span else None
                label = labels.index(sample.label)
                split = settle(own_split or folder_split(sample.key), default)
                where = f"{name}:{sample.key}"
                found = record(where, image, sample.captions, label, split, sample.fault)
                yield found._replace(place=span and (number, span[0]))

    count = len(first) if len(names) == 1 else None
    doubt = captions.doubt(((sample.key, sample.captions) for sample in first), options.lines)
    source = Source("WebDataset tars", labels.names, count, listing, names, records, True, doubt)
    return replace(source, pieces=len(names), plain_tars=plain if len(plain) == len(names) else ())


def _is_packed_folder(file: File) -> bool:
    """It has folders, and none of the members that only this reader takes labels from."""
    with open_tar(file) as tar:
        headers = list(islice(tar_headers(file, tar), HEADERS_LOOKED_AT))
    has_folders = any(h.isdir() or "/" in h.name.removeprefix("./") for h in headers)
    return has_folders and not any(h.name.endswith((".cls", ".label", ".json")) for h in headers)


def _prepared_classes(root: Path) -> tuple[str, ...]:
    """The class names that `prepare` leaves above its train/ and test/."""
    for path in (root / "manifest.json", root.parent / "manifest.json"):
        if path.is_file() and (path.parent == root or root.name in ("train", "test")):
            manifest = parse_json(read_text(path), path)
            if isinstance(manifest, dict) and isinstance(manifest.get("classes"), list):
                return tuple(map(str, manifest["classes"]))
    return ()


def _check_end(file: File) -> bool:
    """Find a cut tar before any work is done. Returns whether it is uncompressed.

    A compressed one shows a cut only when it is read.
    """
    with reading(file), file.open("rb") as stream:
        size = stream.seek(0, io.SEEK_END)
        is_plain = _bytes_at(stream, 257, 5) == b"ustar"
        if not size or (is_plain and _bytes_at(stream, max(0, size - len(END)), len(END)) != END):
            raise incomplete(file)
    return is_plain


def _bytes_at(stream: IO[bytes], offset: int, size: int) -> bytes:
    stream.seek(offset)
    return stream.read(size)


def _index(file: File, options: Options) -> list[_Sample]:
    """Pair the members in any order. Sorted by offset, a compressed tar need never rewind."""
    samples, found = [], dict[str, None]()
    image_column = (options.image_column or "").lower().lstrip(".")
    pictures = (f".{image_column}",) if image_column else IMAGE_SUFFIXES
    groups = _groups(file, options)
    masks = pairing.masks([f"{name}.png" for name, _ in groups])
    for name, members in groups:
        spans = [member.span for field, member in members.items() if f".{field}" in pictures]
        texts = {field: member.text for field, member in members.items() if member.is_text}
        words: tuple[str, ...] = ()
        label, fault = "", None
        found.update(dict.fromkeys(members))
        try:
            fields = _fields({f: text for f, text in texts.items() if text is not None}, options)
            found.update(dict.fromkeys(fields))
            words = tuple(captions.values(fields, options.caption_column, ("txt", *CAPTION)))
            labels = captions.values(fields, options.label_column, ("cls", *LABEL))
            label = labels[0] if len(labels) == 1 else ""
        except UnicodeDecodeError:
            fault = "its text is not saved as UTF-8"
        except ValueError:
            fault = captions.BAD_JSON
        if not any(words) and not label and not fault:
            fault = TOO_LONG if None in texts.values() else MASK if f"{name}.png" in masks else None
        for span in spans:
            fits = span[1] <= MAX_IMAGE_BYTES
            too_large = f"an image in a tar is over {MAX_IMAGE_BYTES >> 20} MiB"
            samples.append(
                _Sample(name, span if fits else None, words, label, fault if fits else too_large)
            )
        if not spans and (words or label):
            samples.append(_Sample(name, None, words, label))
    flags = filter(None, (options.caption_column, options.label_column))
    absent = [flag for flag in flags if not matching(found, flag.lstrip("."), ())]
    usable = (s.span and (any(s.captions) or s.label or not options.needs_text) for s in samples)
    if absent or not any(usable):
        what = f"field {absent[0]!r}" if absent else "image with a caption or label of its name"
        raise (UserError if _has_companions(groups) else _NoSamples)(
            f"{file} has no {what}. Its fields are: {', '.join(list(found)[:30])}.\n"
            "Name them with --image-column and --caption-column, or give one text with --caption."
        )
    return sorted(samples, key=lambda sample: sample.span or (0, 0))


def _has_companions(groups: list[tuple[str, dict[str, _Member]]]) -> bool:
    """Whether an image and another file share WebDataset's key, which ends at the first dot."""
    keys: dict[bool, set[tuple[str, str]]] = {True: set(), False: set()}
    for name, members in groups:
        if not name.lower().endswith(IMAGE_SUFFIXES):  # x.png.txt belongs to a packed folder
            for field in members:
                key = folder_of(name), base_name(name).partition(".")[0]
                keys[f".{field}" in IMAGE_SUFFIXES].add(key)
    return bool(keys[True] & keys[False])


def _groups(file: File, options: Options) -> list[tuple[str, dict[str, _Member]]]:
    """Each key's members by field: where they lie and, if they are text, their bytes."""
    flags = (options.image_column, options.caption_column, options.label_column)
    named = [(flag or "").lower().lstrip(".") for flag in flags]
    groups, newest = [], dict[str, dict[str, _Member]]()
    with open_tar(file) as tar:
        for header in tar_headers(file, tar):
            name = header.name.removeprefix("./")
            if not header.isfile() or any(map(is_hidden, name.split("/"))):
                continue
            # A key ends at the last dot, unless a flag names a longer field, as in `0.left.png`.
            dotted = (field for field in named if field and name.lower().endswith(f".{field}"))
            field = next(dotted, name.rpartition(".")[2].lower())
            name = name[: -len(field) - 1]
            if name not in newest or field in newest[name]:
                newest[name] = {}
                groups.append((name, newest[name]))
            span = (header.offset_data, header.size)
            is_text = field in TEXT_FIELDS or field in named[1:]
            wanted = is_text and header.size <= captions.MAX_TEXT_BYTES
            text = _bytes_at(cast(IO[bytes], tar.fileobj), *span) if wanted else None
            newest[name][field] = _Member(span, is_text, text)
    return groups


def _fields(texts: dict[str, bytes], options: Options) -> dict[str, Any]:
    """The text members, and the keys of the .json member, as one row."""
    decoded = {field: data.decode("utf-8-sig").strip() for field, data in texts.items()}
    fields = captions.json_fields(decoded.pop("json")) if "json" in decoded else {}
    for field, text in decoded.items():
        # The .json may show that the line breaks are part of one caption.
        is_whole = not options.lines and text == as_text(fields.get("caption"))
        is_whole |= field in ("cls", "label")
        fields[field] = text if is_whole else captions.split_text(text, options.lines)
    return fields
