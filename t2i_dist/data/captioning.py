"""The second half of `prepare`: index the samples, and encode each distinct caption once."""

import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from t2i_dist.data import merging, prepared, sharding
from t2i_dist.data.phrasings import phrasings
from t2i_dist.runtime import hardware, progress
from t2i_dist.text.base import TextEncoder

TOKENS_A_COMMIT = 16_384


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


def _write_indexes(folder: Path, classes: Sequence[str], encoder: TextEncoder) -> Indexed:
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
        labelled, captioned = True, False
        for samples in merging.samples(folder):
            rows: dict[str, list[tuple[int, ...]]] = {split: [] for split in prepared.SPLITS}
            sums: dict[str, list[int]] = {split: [] for split in prepared.SPLITS}
            for sample in samples:
                entry, labels, captions = sample.entry, sample.labels, sample.captions
                listed = table.add_list(captions) if captions else add_phrasings(*labels)
                label, split = labels[0] if labels else prepared.NO_LABEL, entry.split
                rows[split].append((sample.shard, entry.offset, entry.length, label, *listed))
                sums[split].append(entry.checksum)
                labelled &= bool(labels)
                captioned |= bool(captions)
            for split in prepared.SPLITS:
                indexes[split].write(np.array(rows[split], prepared.SAMPLE).tobytes())
                checksums[split].write(np.array(sums[split], prepared.CHECKSUM).tobytes())
    return Indexed(labelled, captioned, len(table.numbers), table.cut)


def _write_features(folder: Path, encoder: TextEncoder) -> None:
    """Appends in fixed groups, and notes each on disk: a resumed job writes the same bytes."""
    index = np.memmap(folder / prepared.CAPTIONS, prepared.CAPTION, "r")
    starts = np.flatnonzero(np.diff(index["row"] // TOKENS_A_COMMIT, prepend=-1))
    journal = folder / sharding.PARTS / "encoded"
    journal.touch()
    done = journal.stat().st_size  # a byte for each finished group
    if done == len(starts):
        return
    with (
        (folder / prepared.FEATURES).open("ab") as features,
        (folder / prepared.FEATURE_CHECKSUMS).open("ab") as checksums,
        journal.open("ab", buffering=0) as marks,
        progress.bar("Captions", len(index), "captions", initial=int(starts[done])) as bar,
    ):
        features.truncate(int(index["row"][starts[done]]) * 2 * encoder.spec.width)
        checksums.truncate(int(starts[done]) * prepared.CHECKSUM.itemsize)
        groups = zip(starts.tolist(), np.split(index, starts[1:]), strict=True)
        for start, group in islice(groups, done, None):
            texts = prepared.read_spans(folder / prepared.STRINGS, group["byte"], group["bytes"])
            tokens = [encoder.tokenize(text.decode())[0] for text in texts]
            records = [rows.tobytes() for rows in encoder.features(tokens)]
            features.writelines(records)
            sums = [prepared.checksum(record, n) for n, record in enumerate(records, start)]
            checksums.write(np.array(sums, prepared.CHECKSUM).tobytes())
            for file in (features, checksums):
                file.flush()
                os.fsync(file.fileno())
            marks.write(b".")
            bar.update(len(group))


def write_text(folder: Path, classes: Sequence[str], kind: type[TextEncoder]) -> Indexed:
    encoder = kind(hardware.default_device())
    indexed = _write_indexes(folder, classes, encoder)
    _write_features(folder, encoder)
    return indexed
