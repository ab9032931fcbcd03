"""CIFAR's binary files: records of a label and 32×32 pixels, as a red, a green and a blue plane."""

import re
from collections.abc import Iterator

import numpy as np

from t2i_dist.data.readers.files import base_name, folder_of, incomplete, reading
from t2i_dist.data.readers.labels import Labels, read_classes
from t2i_dist.data.readers.listing import Listing
from t2i_dist.data.readers.source import Options, Record, Source
from t2i_dist.data.readers.splits import default_split, file_split, settle

LAYOUT = "CIFAR's binary files"
SIDE = 32
# The names of the data files and of the class list, and the bytes of labels. The last is used.
VERSIONS = (
    (re.compile(r"(data_batch_\d+|test_batch)\.bin"), "batches.meta.txt", 1),
    (re.compile(r"(train|test)\.bin"), "fine_label_names.txt", 2),
)


def read(listing: Listing, options: Options) -> Source | None:
    for pattern, class_list, label_bytes in VERSIONS:
        names = [name for name in listing.named(".bin") if pattern.fullmatch(base_name(name))]
        lists = [f"{folder_of(name)}/{class_list}".lstrip("/") for name in names[:1]]
        lists = list(filter(listing.exists, lists))
        # Many programs write a train.bin, so only its class list shows that it is CIFAR-100's.
        if names and (lists or label_bytes == 1):
            options.refuse_columns(LAYOUT)
            return _source(listing, options, names, lists, label_bytes)
    return None


def _source(
    listing: Listing, options: Options, names: list[str], lists: list[str], label_bytes: int
) -> Source:
    layout = np.dtype([("labels", "u1", (label_bytes,)), ("planes", "u1", (3, SIDE, SIDE))])

    def blocks(name: str) -> Iterator[np.ndarray]:
        file = listing.file(name)
        if not listing.size(name) or listing.size(name) % layout.itemsize:
            raise incomplete(file)
        with reading(file), file.open("rb") as stream:
            while block := stream.read(1000 * layout.itemsize):
                yield np.frombuffer(block, layout)

    seen = {n for name in names for block in blocks(name) for n in block["labels"][:, -1].tolist()}
    given = options.classes or (read_classes(listing.file(lists[0])) if lists else ())
    classes = Labels.numbered(seen, given)
    splits = {name: file_split(base_name(name)) or "train" for name in names}
    default = default_split(splits.values())

    def records() -> Iterator[Record]:
        for name in names:
            split = settle(splits[name], default)
            pairs = (
                pair
                for block in blocks(name)
                for pair in zip(
                    np.ascontiguousarray(block["planes"].transpose(0, 2, 3, 1)),
                    block["labels"][:, -1].tolist(),
                    strict=True,
                )
            )
            for index, (image, label) in enumerate(pairs):
                yield Record(f"{name}:{index}", image, (), label, split)

    count = sum(map(listing.size, names)) // layout.itemsize
    return Source(LAYOUT, classes, count, listing, names + lists, records)
