"""The second half of `prepare`: index the samples, and encode each distinct caption once."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from t2i_dist.data import prepared, sharding
from t2i_dist.data.merging import Sample
from t2i_dist.data.phrasings import phrasings
from t2i_dist.data.readers import Source
from t2i_dist.runtime import filling, hardware
from t2i_dist.runtime.world import World
from t2i_dist.text.base import TextEncoder

TOKENS_A_COMMIT = 16_384
SURVEYED = 256  # records, for the early estimate
LONG_JOB = 20_000  # records
OR_LIVE = " Or add --features live, to encode captions during training."


class Indexed(NamedTuple):
    labelled: bool
    captioned: bool
    captions: int
    cut: int  # captions that were too long for the encoder


class _Table:
    """Gives each new caption the next number, and its place in the file of features."""

    def __init__(self, encoder: TextEncoder, create: Callable[[str], BinaryIO]) -> None:
        self.encoder = encoder
        self.strings, self.index = create(prepared.STRINGS), create(prepared.CAPTIONS)
        self.lists, self.checksums = create(prepared.LISTS), create(prepared.STRING_CHECKSUMS)
        self.numbers: dict[bytes, int] = {}  # by hash, so that long captions take no more memory
        self.rows = self.cut = 0
        self.number("")

    def number(self, caption: str) -> int:
        text = caption.encode()
        key = hashlib.blake2b(text, digest_size=16).digest()
        if key not in self.numbers:
            tokens, cut = self.encoder.tokenize(caption)
            entry = (self.rows, 1 + len(tokens), self.strings.tell(), len(text))
            self.index.write(np.array(entry, prepared.CAPTION).tobytes())
            self.strings.write(text)
            checksum = prepared.checksum(text, len(self.numbers))
            self.checksums.write(np.array(checksum, prepared.CHECKSUM).tobytes())
            self.rows += 1 + len(tokens)
            self.cut += cut
            self.numbers[key] = len(self.numbers)
        return self.numbers[key]

    def add_list(self, captions: Sequence[str]) -> tuple[int, int]:
        """A sample's `first` and `captions`."""
        first = self.lists.tell() // prepared.LIST.itemsize
        self.lists.write(np.array(list(map(self.number, captions)), prepared.LIST).tobytes())
        return first, len(captions)


def write_indexes(
    folder: Path,
    parts: Iterable[list[Sample]],
    classes: Sequence[str],
    encoder: TextEncoder,
    buckets: bool,
) -> Indexed:
    with ExitStack() as stack:

        def create(name: str) -> BinaryIO:
            (folder / name).parent.mkdir(exist_ok=True)
            return stack.enter_context((folder / name).open("wb"))

        @functools.cache
        def add_phrasings(*labels: int) -> tuple[int, int]:
            every = (phrasings(classes[label], len(classes)) for label in labels)
            return table.add_list(list(chain.from_iterable(every)))

        table = _Table(encoder, create)
        indexes = {split: create(prepared.index_name(split)) for split in prepared.SPLITS}
        checksums = {split: create(prepared.checksums_name(split)) for split in prepared.SPLITS}
        shapes = {s: create(prepared.buckets_name(s)) for s in prepared.SPLITS if buckets}
        labelled, captioned = True, False
        for samples in parts:
            rows: dict[str, list[tuple[int, ...]]] = {split: [] for split in prepared.SPLITS}
            sums: dict[str, list[int]] = {split: [] for split in prepared.SPLITS}
            for entry, split, shard, _, labels, captions in samples:
                listed = table.add_list(captions) if captions else add_phrasings(*labels)
                label = labels[0] if labels else prepared.NO_LABEL
                rows[split].append((shard, entry.offset, entry.length, label, *listed))
                sums[split].append(entry.checksum)
                if buckets:
                    shapes[split].write(bytes([entry.bucket]))
                labelled &= bool(labels)
                captioned |= bool(captions)
            for split in prepared.SPLITS:
                indexes[split].write(np.array(rows[split], prepared.SAMPLE).tobytes())
                checksums[split].write(np.array(sums[split], prepared.CHECKSUM).tobytes())
    return Indexed(labelled, captioned, len(table.numbers), table.cut)


def foresee_room(source: Source, folder: Path, encoder: TextEncoder) -> None:
    """Before the images of a long job. Captions that repeat may need any less, and must wait."""
    count = source.count or (source.pieces and source.pieces * sum(1 for _ in source.piece(0)))
    if count < LONG_JOB:
        return
    captions = [text for record in islice(source.records(), SURVEYED) for text in record.captions]
    if captions and len(set(captions)) > 0.9 * len(captions):
        rows = sum(1 + len(encoder.tokenize(caption)[0]) for caption in set(captions))
        size = count * rows * 2 * encoder.spec.width // SURVEYED
        size = filling.unwritten({folder / prepared.FEATURES: size})
        filling.check_room(folder, size, "The text features will take about", OR_LIVE)


def write_features(folder: Path, encoder: TextEncoder, world: World) -> None:
    """A collective. The groups are fixed, so a resumed job writes the same bytes."""
    index = np.memmap(folder / prepared.CAPTIONS, prepared.CAPTION, "r")
    starts = np.flatnonzero(np.diff(index["row"] // TOKENS_A_COMMIT, prepend=-1)).tolist()
    groups, row_bytes = list(pairwise([*starts, len(index)])), 2 * encoder.spec.width
    features, checksums = folder / prepared.FEATURES, folder / prepared.FEATURE_CHECKSUMS
    sizes = {
        features: int(index["row"][-1] + index["rows"][-1]) * row_bytes,
        checksums: len(index) * prepared.CHECKSUM.itemsize,
    }
    bf16 = encoder.bears_bf16 and hardware.uses_bf16("auto", encoder.device)

    def encode(number: int) -> filling.Group:
        start, stop = groups[number]
        group = index[start:stop]
        texts = prepared.read_spans(folder / prepared.STRINGS, group["byte"], group["bytes"])
        tokens = [encoder.tokenize(text.decode())[0] for text in texts]
        with hardware.autocast(encoder.device, bf16):
            records = [rows.tobytes() for rows in encoder.features(tokens)]
        sums = np.array(
            list(map(prepared.checksum, records, range(start, stop))), prepared.CHECKSUM
        )
        return {
            features: (int(group["row"][0]) * row_bytes, b"".join(records)),
            checksums: (start * sums.itemsize, sums.tobytes()),
        }

    needed = filling.unwritten(sizes)
    world.first(lambda: filling.check_room(folder, needed, "The text features take", OR_LIVE))
    journal, counts = folder / sharding.PARTS / "encoded", [stop - start for start, stop in groups]
    filling.fill(sizes, journal, counts, encode, ("Captions", "captions"), world)
