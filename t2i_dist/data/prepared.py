"""A prepared set on disk, read at random. docs/formats.md describes the files."""

__lazy_modules__ = ["t2i_dist.data.images", "t2i_dist.text.encoders"]  # few sets need them

import json
import os
import re
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NotRequired, TypedDict

import imagecodecs
import numpy as np
from pydantic import TypeAdapter

from t2i_dist import formats
from t2i_dist.data.images import Frame, conform
from t2i_dist.data.shape import Shape
from t2i_dist.errors import UserError
from t2i_dist.runtime import files, hardware
from t2i_dist.text.base import TextEncoder
from t2i_dist.text.encoders import by_spec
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
TARS = "tars"  # for a set in place, a link to the folder of the user's tars
FILE_NAME = re.compile(r"[a-z]+/[\w-]+\.[a-z]+")
BEFORE_FITS = {"fit": "crop", "background": "#ffffff"}  # what format 1 did to every image
CURE = "Copy the prepared set again, or remove it and run `t2i-dist prepare`."


def index_name(split: str) -> str:
    return f"index/{split}.bin"


def checksums_name(split: str) -> str:
    return f"checksums/{split}.bin"


def buckets_name(split: str) -> str:
    return f"index/{split}-buckets.bin"


class Tar(TypedDict):
    name: str
    bytes: int


class SplitEntry(TypedDict):
    count: int
    shards: list[str]


class Manifest(TypedDict):
    format_version: int
    height: int
    width: int
    channels: int
    fit: Literal["auto", "crop", "pad", "buckets"]
    background: str  # as #rrggbb
    classes: list[str]
    labelled: bool  # every sample has a label
    captioned: bool  # some captions came from the source, and not from labels
    text_encoder: dict[str, Any]  # a TextSpec
    splits: dict[str, SplitEntry]
    files: dict[str, files.Seal]
    buckets: NotRequired[list[list[int]]]  # the height and width of each
    tars: NotRequired[list[Tar]]  # of a set in place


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


def token(picture: bytes) -> bytes:
    """Stands for a picture in a user's tar, whose number is not known when it is first read."""
    return checksum(picture, 0).to_bytes(4)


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
        has_checksums = "checksum" in stored or STRING_CHECKSUMS in manifest["files"]
        if has_checksums and stored.pop("checksum") != files.fingerprint(stored):
            raise ValueError
        _check_consistent(manifest)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{path} is damaged, or is not from t2i-dist. {CURE}") from None
    return manifest, stored


def _check_consistent(manifest: Manifest) -> None:
    """Raises KeyError or ValueError. It is all that guards a manifest of format 1."""
    sizes = {name: seal["bytes"] for name, seal in manifest["files"].items()}
    needed = {LISTS, CAPTIONS, STRINGS} | (set() if STRING_CHECKSUMS in sizes else {FEATURES})
    for tar in manifest.get("tars", ()):
        if {"/", ".."} & set(PurePosixPath(tar["name"]).parts):
            raise ValueError
    for height, width in manifest.get("buckets", ()):
        _SHAPE.validate_python({"height": height, "width": width, "channels": 1})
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
        self.buckets = [(h, w) for h, w in self.manifest.get("buckets", [self.shape.sides])]
        self.in_place = "tars" in self.manifest
        self.stores_features = FEATURES in self.manifest["files"]
        self._encoding = threading.Lock()
        for tar in self.manifest.get("tars", ()):
            seal = files.Seal(bytes=tar["bytes"], sha256="")
            if problem := files.damage(folder / TARS / tar["name"], seal, read=False):
                raise UserError(f"{problem}. {self._cure(TARS)}")

    def _cure(self, name: str) -> str:
        if not name.startswith(TARS):
            return CURE
        link = self.folder / TARS
        return f"Restore the tars, point the link {link} at them, or prepare the set again."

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
            self.check([name] if name in self.manifest["files"] else [], read=False)
            raise UserError(
                f"{self.folder / name} is damaged (a record's checksum fails). {self._cure(name)}"
            )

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
        found = self._read(distinct) if self.stores_features else self._encode(distinct)
        return [found[place] for place in places]

    @cached_property
    def _encoder(self) -> TextEncoder:
        return by_spec(self.shape.text)(hardware.default_device(int(os.getenv("LOCAL_RANK", 0))))

    def _encode(self, numbers: np.ndarray) -> list[Features]:
        with self._encoding:  # the loader has several threads
            tokens = [self._encoder.tokenize(caption)[0] for caption in self.strings(numbers)]
            return self._encoder.features(tokens)

    def _read(self, distinct: np.ndarray) -> list[Features]:
        entries = self.captions[distinct]
        spans = read_spans(
            self.folder / FEATURES,
            entries["row"] * self.row_bytes,
            entries["rows"] * self.row_bytes,
        )
        self.check_records(FEATURES, FEATURE_CHECKSUMS, distinct, spans)
        width = self.shape.text.width
        return [np.frombuffer(span, np.float16).reshape(-1, width) for span in spans]


@dataclass(frozen=True)
class Split:
    data: Prepared
    name: str

    def __len__(self) -> int:
        return self.data.manifest["splits"][self.name]["count"]

    @cached_property
    def shards(self) -> list[str]:
        if self.data.in_place:
            return [f"{TARS}/{tar['name']}" for tar in self.data.manifest["tars"]]
        return self.data.manifest["splits"][self.name]["shards"]

    @property
    def samples(self) -> np.ndarray:
        return self.data.index(index_name(self.name), SAMPLE)

    def first_captions(self, rows: np.ndarray) -> np.ndarray:
        """The number of each sample's first caption: for a labelled image, its bare label."""
        return self.data.lists[self.samples["first"][rows]]

    @cached_property
    def buckets(self) -> np.ndarray:
        """Each sample's, as a number in `data.buckets`."""
        if "buckets" not in self.data.manifest:
            return np.broadcast_to(np.uint8(0), len(self))
        return self.data.index(buckets_name(self.name), np.dtype("u1"))

    @cached_property
    def bucket_sizes(self) -> list[int]:
        return [int(np.count_nonzero(self.buckets == n)) for n in range(len(self.data.buckets))]

    def own_images(self, rows: np.ndarray) -> np.ndarray:
        """At their own shape. The rows must be of one bucket."""
        return self.images(rows, self.data.buckets[self.buckets[rows[0]]])

    def images(self, rows: np.ndarray, sides: tuple[int, int] | None = None) -> np.ndarray:
        """uint8 [rows, H, W, C]. By default, the images of all buckets take the set's size."""
        data, samples, checksums = self.data, self.samples[rows], checksums_name(self.name)
        sides, channels = sides or data.shape.sides, data.shape.channels
        pixels = np.empty((len(rows), *sides, channels), np.uint8)
        as_stored = np.array([own == sides and not data.in_place for own in data.buckets])
        as_stored = as_stored[self.buckets[rows]].tolist()
        targets = pixels[..., 0] if channels == 1 else pixels
        for shard in np.unique(samples["shard"]):
            path = data.folder / self.shards[shard]
            places = np.flatnonzero(samples["shard"] == shard)
            spans = read_spans(path, samples["offset"][places], samples["length"][places])
            if checksums in data.manifest["files"]:
                records = map(token, spans) if data.in_place else spans
                data.check_records(self.shards[shard], checksums, rows[places], records)
            try:
                for place, span in zip(places.tolist(), spans, strict=True):
                    if as_stored[place]:
                        targets[place] = imagecodecs.png_decode(span)
                    else:
                        pixels[place] = conform(span, self._frame(sides)).pixels
            except (imagecodecs.PngError, ValueError):  # format 1 relies on the PNG's own CRCs
                raise UserError(f"{path} is damaged (an image cannot be read). {CURE}") from None
        return pixels

    def _frame(self, sides: tuple[int, int]) -> Frame:
        manifest = self.data.manifest
        red, green, blue = bytes.fromhex(manifest["background"][1:])
        fit = "auto" if manifest["fit"] == "buckets" else manifest["fit"]
        return Frame(sides, manifest["channels"], fit, (red, green, blue), hurried=True)
