"""A prepared set on disk, read at random. docs/formats.md describes the files."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, cast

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

LISTS = "index/caption-lists.bin"
OVERLAPS = "index/overlaps.bin"
CAPTIONS = "text/index.bin"
STRINGS = "text/captions.bin"
FEATURES = "text/features.bin"
CURE = "Copy the prepared set again, or remove it and run `t2i-dist prepare`."


def index_name(split: str) -> str:
    return f"index/{split}.bin"


class SplitEntry(TypedDict):
    count: int
    shards: list[str]


class Manifest(TypedDict):
    format_version: int
    height: int
    width: int
    channels: int
    classes: list[str]
    labelled: bool  # every sample has a label
    captioned: bool  # some captions came from the source, and not from labels
    text_encoder: dict[str, Any]  # a TextSpec
    splits: dict[str, SplitEntry]
    files: dict[str, files.Seal]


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


def _note(fingerprint: str) -> Path:
    return files.cache_folder() / "sets" / files.fingerprint(fingerprint)[:32]


def last_seen(fingerprint: str) -> list[Path]:
    """The places that `remember` has noted, the latest first."""
    note = _note(fingerprint)
    return list(map(Path, json.loads(note.read_bytes()))) if note.is_file() else []


class Prepared:
    """Opening a set checks that each of its files is there, at its full size."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / MANIFEST
        if not path.is_file():
            raise UserError(
                f"{folder} is not a prepared set: it has no {MANIFEST}.\n"
                "Make one with `t2i-dist prepare SOURCE --out DIR`."
            )
        try:
            self._stored = json.loads(path.read_bytes())
            header = formats.upgrade("set", self._stored, path)
            self.shape = TypeAdapter(Shape).validate_python(
                header | {"text": header["text_encoder"]}
            )
            self.manifest = cast(Manifest, header)
            names = list(self.manifest["files"])
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged, or is not from t2i-dist. {CURE}") from None
        self.check(names, read=False)
        self.classes = self.shape.classes
        self.row_bytes = 2 * self.shape.text.width  # of the text features
        self.train, self.test = (Split(self, name) for name in SPLITS)
        self.lists = _map(folder / LISTS, LIST)
        self.captions = _map(folder / CAPTIONS, CAPTION)

    def check(self, names: Sequence[str], *, read: bool = True) -> None:
        for name in names:
            if problem := files.damage(self.folder / name, self.manifest["files"][name], read=read):
                raise UserError(f"{problem}. {CURE}")

    @cached_property
    def fingerprint(self) -> str:
        """The same for the same images and captions, wherever they were prepared.

        It is of the manifest as stored, so that no migration changes it. The text features are
        left out: their last bits depend on the processor.
        """
        sealed = {name: seal for name, seal in self.manifest["files"].items() if name != FEATURES}
        return files.fingerprint({**self._stored, "files": sealed})

    def remember(self) -> None:
        """Note this set's place in the user's cache, so that a model file alone can find it."""
        places = dict.fromkeys([self.folder.resolve(), *last_seen(self.fingerprint)])
        with suppress(OSError):  # a read-only home folder only means passing --data
            files.write_json(_note(self.fingerprint), [str(p) for p in places if p.is_dir()])

    @cached_property
    def overlaps(self) -> np.ndarray:
        """The sorted rows of the test split whose picture is also in the training split.

        Only a split that the source gave can have any. Format 1 did not record them.
        """
        known = OVERLAPS in self.manifest["files"]
        return _map(self.folder / OVERLAPS, LIST) if known else np.empty(0, LIST)

    @property
    def held_out(self) -> "Split":
        """The test images. Only a set of a single image has none."""
        return self.test if len(self.test) else self.train

    def strings(self, numbers: np.ndarray) -> list[str]:
        entries = self.captions[numbers]
        spans = read_spans(self.folder / STRINGS, entries["byte"], entries["bytes"])
        return [span.decode() for span in spans]

    def all_features(self) -> np.ndarray:
        """Every row of the text features, and then a row of zeros for padding."""
        count = self.manifest["files"][FEATURES]["bytes"] // self.row_bytes
        rows = np.zeros((count + 1, self.shape.text.width), np.float16)
        with (self.folder / FEATURES).open("rb") as file:
            file.readinto(rows[:-1].data)
        return rows

    def features(self, numbers: np.ndarray) -> list[Features]:
        distinct, places = np.unique(numbers, return_inverse=True)
        entries = self.captions[distinct]
        spans = read_spans(
            self.folder / FEATURES,
            entries["row"] * self.row_bytes,
            entries["rows"] * self.row_bytes,
        )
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

    @cached_property
    def samples(self) -> np.ndarray:
        return _map(self.data.folder / index_name(self.name), SAMPLE)

    def first_captions(self, rows: np.ndarray) -> np.ndarray:
        """The number of each sample's first caption: for a labelled image, its bare label."""
        return self.data.lists[self.samples["first"][rows]]

    def images(self, rows: np.ndarray) -> np.ndarray:
        """uint8 [rows, H, W, C]."""
        samples = self.samples[rows]
        sides, channels = self.data.shape.sides, self.data.shape.channels
        pixels = np.empty((len(rows), *sides, channels), np.uint8)
        targets = pixels[..., 0] if channels == 1 else pixels
        for shard in np.unique(samples["shard"]):
            path = self.data.folder / self.shards[shard]
            places = np.flatnonzero(samples["shard"] == shard)
            spans = read_spans(path, samples["offset"][places], samples["length"][places])
            try:
                for place, span in zip(places.tolist(), spans, strict=True):
                    targets[place] = imagecodecs.png_decode(span)
            except (imagecodecs.PngError, ValueError):  # each PNG carries a checksum
                raise UserError(f"{path} is damaged (an image cannot be read). {CURE}") from None
        return pixels
