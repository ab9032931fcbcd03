"""A prepared set on disk, read at random. docs/formats.md describes the files."""

import json
import os
import re
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypedDict

import imagecodecs
import numpy as np
from pydantic import TypeAdapter

from t2i_dist import formats
from t2i_dist.data.shape import Shape
from t2i_dist.errors import UserError
from t2i_dist.runtime import files
from t2i_dist.text.features import Features

MANIFEST = "manifest.json"
SPLITS = ("train", "test")
EMPTY_CAPTION = 0  # the number of "", which every set has
NO_LABEL = -1

SAMPLE = np.dtype(
    [
        ("shard", "<u4"),
        ("offset", "<i8"),  # of the PNG within the tar
        ("length", "<u4"),
        ("label", "<i4"),
        ("first", "<i8"),  # the sample's captions are lists[first : first + captions]
        ("captions", "<i4"),
    ]
)
CAPTION = np.dtype([("row", "<i8"), ("rows", "<i4"), ("byte", "<i8"), ("bytes", "<i4")])
LIST = np.dtype("<i8")
CHECKSUM = np.dtype("<u4")

LISTS = "index/caption-lists.bin"
OVERLAPS = "index/overlaps.bin"
CAPTIONS = "text/index.bin"
STRINGS = "text/captions.bin"
FEATURES = "text/features.bin"
STRING_CHECKSUMS = "checksums/captions.bin"
FEATURE_CHECKSUMS = "checksums/features.bin"
FILE_NAME = re.compile(r"[a-z]+/[\w-]+\.[a-z]+")
BEFORE_FITS = {"fit": "crop", "background": "#ffffff"}  # what format 1 did to every image
CURE = "Copy the prepared set again, or remove it and run `t2i-dist prepare`."


def index_name(split: str) -> str:
    return f"index/{split}.bin"


def checksums_name(split: str) -> str:
    return f"checksums/{split}.bin"


class SplitEntry(TypedDict):
    count: int
    shards: list[str]


class Manifest(TypedDict):
    format_version: int
    height: int
    width: int
    channels: int
    fit: Literal["auto", "crop", "pad"]
    background: str  # as #rrggbb
    classes: list[str]
    labelled: bool  # every sample has a label
    captioned: bool  # some captions came from the source, and not from labels
    text_encoder: dict[str, Any]  # a TextSpec
    splits: dict[str, SplitEntry]
    files: dict[str, files.Seal]


_MANIFEST, _SHAPE = TypeAdapter(Manifest), TypeAdapter(Shape)


def _map(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def read_spans(path: Path, offsets: np.ndarray, lengths: np.ndarray) -> list[bytes]:
    """Only the bytes asked for. A memory map would keep all that it had touched resident."""
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # no reading ahead
        spans = zip(lengths.tolist(), offsets.tolist(), strict=True)
        return [os.pread(descriptor, length, offset) for length, offset in spans]


def checksum(record: bytes | memoryview, number: int) -> int:
    """A CRC-32 that starts from the record's number, so that a record which has moved fails too."""
    return imagecodecs.deflate_crc32(record, (number + 1) & 0xFFFFFFFF)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    files.write_json(folder / MANIFEST, {**manifest, "checksum": files.fingerprint(manifest)})


def read_manifest(folder: Path) -> tuple[Manifest, dict[str, Any]]:
    """The manifest as this release would write it, and as it is stored, without its checksum."""
    path = folder / MANIFEST
    if not path.is_file():
        raise UserError(
            f"{folder} is not a prepared set: it has no {MANIFEST}.\n"
            "Make one with `t2i-dist prepare SOURCE --out DIR`."
        )
    try:
        stored = json.loads(path.read_bytes())
        upgraded = BEFORE_FITS | formats.upgrade("set", stored, path)
        manifest = _MANIFEST.validate_python(upgraded, strict=True)
        _SHAPE.validate_python({**manifest, "text": manifest["text_encoder"]})
        has_checksums = "checksum" in stored or FEATURE_CHECKSUMS in manifest["files"]
        if has_checksums and stored.pop("checksum") != files.fingerprint(stored):
            raise ValueError
        _check_consistent(manifest)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{path} is damaged, or is not from t2i-dist. {CURE}") from None
    return manifest, stored


def _check_consistent(manifest: Manifest) -> None:
    """Raises KeyError or ValueError. It is all that guards a manifest of format 1."""
    sizes = {name: seal["bytes"] for name, seal in manifest["files"].items()}
    needed = {LISTS, CAPTIONS, STRINGS, FEATURES}
    for split in SPLITS:
        count, shards = (entry := manifest["splits"][split])["count"], entry["shards"]
        if sizes[index_name(split)] != count * SAMPLE.itemsize or shards != sorted(set(shards)):
            raise ValueError
        if set(shards) != {name for name in sizes if name.startswith(f"{split}/")}:
            raise ValueError
    if not needed <= sizes.keys() or not all(map(FILE_NAME.fullmatch, sizes)):
        raise ValueError


def _note(fingerprint: str) -> Path:
    return files.cache_folder() / "sets" / files.fingerprint(fingerprint)[:32]


def last_seen(fingerprint: str) -> list[Path]:
    """The places that `remember` has noted, the latest first. A damaged note counts as none."""
    try:
        return TypeAdapter(list[Path]).validate_json(_note(fingerprint).read_bytes())
    except (OSError, ValueError):
        return []


class Prepared:
    """All that it hands out has been checked, and damage raises a `UserError`.

    Opening checks the manifest, and each file's size. An index is hashed when it is first used.
    Images, captions and features are checked record by record, as they are read.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest, self._stored = read_manifest(folder)
        self.shape = _SHAPE.validate_python(
            {**self.manifest, "text": self.manifest["text_encoder"]}
        )
        self._hashed: set[str] = set()
        self._hashing = threading.Lock()  # the loader's threads would each hash the same file
        self._indexes: dict[str, np.ndarray] = {}
        self.check(list(self.manifest["files"]), read=False)
        self.classes = self.shape.classes
        self.row_bytes = 2 * self.shape.text.width  # of the text features
        self.train, self.test = (Split(self, name) for name in SPLITS)

    def check(self, names: Sequence[str], *, read: bool = True) -> None:
        """Compare whole files with the manifest. Each is hashed only once."""
        with self._hashing:
            for name in names:
                seal, hashing = self.manifest["files"][name], read and name not in self._hashed
                if problem := files.damage(self.folder / name, seal, read=hashing):
                    raise UserError(f"{problem}. {CURE}")
                if hashing:
                    self._hashed.add(name)

    def index(self, name: str, dtype: np.dtype) -> np.ndarray:
        """One of the small files, mapped into memory once its hash is found right."""
        if name not in self._indexes:
            self.check([name])
            self._indexes[name] = _map(self.folder / name, dtype)
        return self._indexes[name]

    def check_records(
        self, name: str, checksums: str, numbers: np.ndarray, records: Iterable[bytes | memoryview]
    ) -> None:
        """Records of the file `name`. Format 1 has no `checksums`, so its whole file is hashed."""
        if checksums not in self.manifest["files"]:
            if name not in self._hashed:
                self.check([name])
        elif self.index(checksums, CHECKSUM)[numbers].tolist() != list(
            map(checksum, records, numbers.tolist())
        ):
            self.check([name], read=False)
            raise UserError(f"{self.folder / name} is damaged (a record's checksum fails). {CURE}")

    @property
    def lists(self) -> np.ndarray:
        return self.index(LISTS, LIST)

    @property
    def captions(self) -> np.ndarray:
        return self.index(CAPTIONS, CAPTION)

    @cached_property
    def fingerprint(self) -> str:
        """The same for the same images and captions, wherever they were prepared.

        It is of the manifest as stored, so that no migration changes it. The text features are
        left out: their last bits depend on the processor.
        """
        varying = (FEATURES, FEATURE_CHECKSUMS)
        sealed = {name: seal for name, seal in self._stored["files"].items() if name not in varying}
        return files.fingerprint({**self._stored, "files": sealed})

    def remember(self) -> None:
        """Note this set's place in the user's cache, so that a model file alone can find it."""
        places = dict.fromkeys([self.folder.resolve(), *last_seen(self.fingerprint)])
        with suppress(OSError):  # a read-only home folder only means passing --data
            files.write_json(_note(self.fingerprint), [str(p) for p in places if p.is_dir()])

    @property
    def overlaps(self) -> np.ndarray:
        """The sorted rows of the test split whose picture is also in the training split.

        They come from a split that the source gave, or from pictures that resizing made equal.
        Format 1 did not record them.
        """
        known = OVERLAPS in self.manifest["files"]
        return self.index(OVERLAPS, LIST) if known else np.empty(0, LIST)

    def strings(self, numbers: np.ndarray) -> list[str]:
        entries = self.captions[numbers]
        spans = read_spans(self.folder / STRINGS, entries["byte"], entries["bytes"])
        self.check_records(STRINGS, STRING_CHECKSUMS, numbers, spans)
        return [span.decode() for span in spans]

    def all_features(self) -> np.ndarray:
        """Every row of the text features, and then a row of zeros for padding."""
        count = self.manifest["files"][FEATURES]["bytes"] // self.row_bytes
        rows = np.zeros((count + 1, self.shape.text.width), np.float16)
        with (self.folder / FEATURES).open("rb") as file:
            file.readinto(rows[:-1].data)
        spans = zip(self.captions["row"].tolist(), self.captions["rows"].tolist(), strict=True)
        records = (rows[row : row + count].data.cast("B") for row, count in spans)
        self.check_records(FEATURES, FEATURE_CHECKSUMS, np.arange(len(self.captions)), records)
        return rows

    def features(self, numbers: np.ndarray) -> list[Features]:
        distinct, places = np.unique(numbers, return_inverse=True)
        entries = self.captions[distinct]
        spans = read_spans(
            self.folder / FEATURES,
            entries["row"] * self.row_bytes,
            entries["rows"] * self.row_bytes,
        )
        self.check_records(FEATURES, FEATURE_CHECKSUMS, distinct, spans)
        found = [
            np.frombuffer(span, np.float16).reshape(-1, self.shape.text.width) for span in spans
        ]
        return [found[place] for place in places]


@dataclass(frozen=True)
class Split:
    data: Prepared
    name: str

    def __len__(self) -> int:
        return self.data.manifest["splits"][self.name]["count"]

    @property
    def shards(self) -> list[str]:
        return self.data.manifest["splits"][self.name]["shards"]

    @property
    def samples(self) -> np.ndarray:
        return self.data.index(index_name(self.name), SAMPLE)

    def first_captions(self, rows: np.ndarray) -> np.ndarray:
        """The number of each sample's first caption: for a labelled image, its bare label."""
        return self.data.lists[self.samples["first"][rows]]

    def images(self, rows: np.ndarray) -> np.ndarray:
        """uint8 [rows, H, W, C]."""
        samples, checksums = self.samples[rows], checksums_name(self.name)
        sides, channels = self.data.shape.sides, self.data.shape.channels
        pixels = np.empty((len(rows), *sides, channels), np.uint8)
        targets = pixels[..., 0] if channels == 1 else pixels
        for shard in np.unique(samples["shard"]):
            path = self.data.folder / self.shards[shard]
            places = np.flatnonzero(samples["shard"] == shard)
            spans = read_spans(path, samples["offset"][places], samples["length"][places])
            if checksums in self.data.manifest["files"]:
                self.data.check_records(self.shards[shard], checksums, rows[places], spans)
            try:
                for place, span in zip(places.tolist(), spans, strict=True):
                    targets[place] = imagecodecs.png_decode(span)
            except (imagecodecs.PngError, ValueError):  # format 1 relies on the PNG's own CRCs
                raise UserError(f"{path} is damaged (an image cannot be read). {CURE}") from None
        return pixels
