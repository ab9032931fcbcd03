"""The second half of `prepare`: number the distinct captions, and encode each one once."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from t2i_dist.data import prepared, sharding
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

    def __init__(self, encoder: TextEncoder, strings: BinaryIO, index: BinaryIO) -> None:
        self.encoder, self.strings, self.index = encoder, strings, index
        self.numbers: dict[bytes, int] = {}  # by hash, so that long captions take no more memory
        self.rows = self.cut = 0

    def number(self, caption: str) -> int:
        text = caption.encode()
        key = hashlib.blake2b(text, digest_size=16).digest()
        if key not in self.numbers:
            tokens, cut = self.encoder.tokenize(caption)
            entry = (self.rows, 1 + len(tokens), self.strings.tell(), len(text))
            self.index.write(np.array(entry, prepared.CAPTION).tobytes())
            self.strings.write(text)
            self.rows += 1 + len(tokens)
            self.cut += cut
            self.numbers[key] = len(self.numbers)
        return self.numbers[key]


def _write_indexes(folder: Path, classes: Sequence[str], encoder: TextEncoder) -> Indexed:
    with ExitStack() as stack:

        def create(name: str) -> BinaryIO:
            (folder / name).parent.mkdir(exist_ok=True)
            return stack.enter_context((folder / name).open("wb"))

        table = _Table(encoder, create(prepared.STRINGS), create(prepared.CAPTIONS))
        lists = create(prepared.LISTS)
        indexes = {split: create(prepared.index_name(split)) for split in prepared.SPLITS}

        def listed(captions: Sequence[str]) -> tuple[int, int]:
            first = lists.tell() // prepared.LIST.itemsize
            lists.write(np.array(list(map(table.number, captions)), prepared.LIST).tobytes())
            return first, len(captions)

        table.number("")
        by_label: dict[int, tuple[int, int]] = {}
        shards = dict.fromkeys(prepared.SPLITS, 0)
        labelled, captioned = True, False
        for part in sharding.finished_parts(folder):
            samples: dict[str, list[tuple[int, ...]]] = {}
            for entry in part["entries"]:
                label = prepared.NO_LABEL if entry.label is None else entry.label
                if not entry.captions and label not in by_label:
                    by_label[label] = listed(phrasings(classes[label], len(classes)))
                captions = listed(entry.captions) if entry.captions else by_label[label]
                sample = (shards[entry.split], entry.offset, entry.length, label, *captions)
                samples.setdefault(entry.split, []).append(sample)
                labelled &= entry.label is not None
                captioned |= bool(entry.captions)
            for split, rows in samples.items():
                indexes[split].write(np.array(rows, prepared.SAMPLE).tobytes())
                shards[split] += 1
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
        journal.open("ab", buffering=0) as marks,
        progress.bar("Captions", len(index), "captions", initial=int(starts[done])) as bar,
    ):
        features.truncate(int(index["row"][starts[done]]) * 2 * encoder.spec.width)
        for group in islice(np.split(index, starts[1:]), done, None):
            texts = prepared.read_spans(folder / prepared.STRINGS, group["byte"], group["bytes"])
            tokens = [encoder.tokenize(text.decode())[0] for text in texts]
            features.writelines(rows.tobytes() for rows in encoder.features(tokens))
            features.flush()
            os.fsync(features.fileno())
            marks.write(b".")
            bar.update(len(group))


def write_text(folder: Path, classes: Sequence[str], kind: type[TextEncoder]) -> Indexed:
    encoder = kind(hardware.default_device())
    indexed = _write_indexes(folder, classes, encoder)
    _write_features(folder, encoder)
    return indexed
