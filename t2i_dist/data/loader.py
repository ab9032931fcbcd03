"""Batches as a function of the step: from the device's memory, or streamed from the disk.

The host makes a step's `Feed`, and the device assembles its `Batch` from that alone. The second
half is a fixed series of tensor operations, so a CUDA graph can hold it.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from t2i_dist import config
from t2i_dist.data import order, prepared
from t2i_dist.data.batch import Batch
from t2i_dist.data.prepared import Split
from t2i_dist.data.stores import ImageStore, Shards
from t2i_dist.runtime import hardware
from t2i_dist.runtime.chunks import ahead, chunks
from t2i_dist.seeds import StepNoise
from t2i_dist.text.features import Text, padded_length

__all__ = ["Batch", "Feed", "Loader", "choose"]

RESIDENT_BYTES = {"cpu": 1 << 30, "cuda": 4 << 30}  # a rank keeps no more; a larger set streams
SURVEYED_STEPS, USUAL_SHARE = 32, 0.9  # nine steps in ten fit the shorter fixed text length


class Feed(NamedTuple):
    """Some rows of a step, before they are assembled."""

    images: Tensor  # as stored, or where the data is in memory, their places there
    text: Tensor  # the padded features, or likewise their places
    mask: Tensor
    labels: Tensor
    flips: Tensor
    keys: Tensor  # of the noise

    def take(self, rows: slice) -> "Feed":
        return Feed(*(tensor[rows] for tensor in self))


class Choice(NamedTuple):
    """What some positions of a run hold."""

    rows: np.ndarray
    captions: np.ndarray
    labels: np.ndarray
    flips: np.ndarray


def choose(
    split: Split,
    positions: np.ndarray,
    seed: int,
    settings: config.Data,
    rows: np.ndarray | None = None,
) -> Choice:
    """The `rows` are for a set with buckets, each of which has an order of its own."""

    def draw(purpose: str) -> np.ndarray:
        return order.uniform(positions, seed, purpose)

    rows = order.samples_at(positions, len(split), seed) if rows is None else rows
    samples = split.samples[rows]
    picks = (draw("caption") * samples["captions"]).astype(np.int64)
    if not split.data.manifest["captioned"]:
        picks[draw("bare") < settings.bare_labels] = 0
    dropped = draw("dropout") < settings.caption_dropout
    return Choice(
        rows,
        np.where(dropped, prepared.EMPTY_CAPTION, split.data.lists[samples["first"] + picks]),
        np.where(dropped, prepared.NO_LABEL, samples["label"]).astype(np.int64),
        (draw("flip") < 0.5) & settings.flip,
    )


class Loader:
    """Streams, unless `keep_in_memory` has been called. The batches are the same either way."""

    def __init__(
        self,
        split: Split,
        settings: config.Data,
        seed: int,
        global_batch: int,
        device: torch.device,
        store: ImageStore | None = None,
    ) -> None:
        self.split, self.data, self.settings = split, split.data, settings
        self.seed, self.global_batch, self.device = seed, global_batch, device
        self.store = Shards(split, settings.flip) if store is None else store
        self.workers = min(8, hardware.cores()) if settings.workers == "auto" else settings.workers
        self.empty = Text.pad(self.data.features(np.array([prepared.EMPTY_CAPTION]))).to(device)
        self.longest = int(self.data.captions["rows"].max()) - 1
        if not self.data.shape.captioned and settings.bare_labels == 1:
            self.longest = self._tokens(split.first_captions(np.arange(len(split))))
        self.members = {}  # each bucket's rows, if there are several
        if len(self.data.buckets) > 1:
            found = (np.flatnonzero(split.buckets == n) for n in range(len(self.data.buckets)))
            self.members = {bucket: rows for bucket, rows in enumerate(found) if len(rows)}
        self.lengths: list[int] = []  # if there are any, all text is padded to one of them
        self.resident: tuple[Tensor, Tensor] | None = None  # all images, and all rows of features

    @property
    def can_stay(self) -> bool:
        """Whether the data could be kept in memory, as two tensors."""
        return self.data.stores_features and not self.members

    @property
    def fits(self) -> bool:
        if not self.can_stay:
            return False
        images = len(self.store) * self.store.read(np.arange(1)).nbytes
        features = self.data.manifest["files"][prepared.FEATURES]["bytes"]
        return images + features <= RESIDENT_BYTES[self.device.type]

    def keep_in_memory(self) -> None:
        first = torch.from_numpy(self.store.read(np.arange(1)))
        images = first.new_empty((len(self.store), *first.shape[1:]), device=self.device)
        for places in chunks(range(len(images))):
            images[places[0] : places[-1] + 1] = torch.from_numpy(self.store.read(places))
        self.resident = images, torch.from_numpy(self.data.all_features()).to(self.device)

    def fix_lengths(self) -> None:
        """Use one or two text lengths from now on, since each costs a compile and a graph.

        A step's length then follows from the global batch, so all ranks replay the same graph.
        """
        steps, rows = range(1, SURVEYED_STEPS + 1), range(self.global_batch)
        found = [self._length(self._choose(step, rows).captions) for step in steps]
        usual = int(np.quantile(found, USUAL_SHARE, method="higher"))
        self.lengths = [usual, self.longest] if 3 * usual <= 2 * self.longest else [self.longest]

    def feeds(self, steps: range, rows: range) -> Iterator[Feed]:
        """Of these `rows` of each step's global batch. Streamed ones are read ahead."""

        def read(step: int) -> Feed:
            return self.feed(step, rows)

        return map(read, steps) if self.resident else ahead(read, steps, self.workers)

    def feed(self, step: int, rows: range) -> Feed:
        """The host's half of the work. Steps count from 1."""
        choice = self._choose(step, rows)
        if not self.lengths:
            length = self._length(choice.captions)
        elif len(self.lengths) == 1:
            length = self.longest
        else:
            tokens = self._tokens(self._choose(step, range(self.global_batch)).captions)
            length = next(length for length in self.lengths if length >= tokens)
        return self._read(choice, self._positions(step, rows), length)

    def examples(self, step: int, rows: range) -> Iterator[Feed]:
        """A feed of each shape and text length. Captions that are too long are left empty."""
        for bucket, length in product(self.members or [None], self.lengths):
            choice = self._choose(step, rows, bucket)
            fit = self.data.captions["rows"][choice.captions] <= 1 + length
            captions = np.where(fit, choice.captions, prepared.EMPTY_CAPTION)
            yield self._read(
                choice._replace(captions=captions), self._positions(step, rows), length
            )

    def assemble(self, feed: Feed) -> Batch:
        """The device's half."""
        images, features = feed.images, feed.text
        if self.resident:
            images = self.resident[0].index_select(0, images)
            features = torch.nn.functional.embedding(features, self.resident[1])
        images, text = self.store.to_input(images, feed.flips), Text(features, feed.mask)
        return Batch(images, text, feed.labels, self.empty, StepNoise(feed.keys))

    def batch(self, step: int, rows: range) -> Batch:
        feed = self.feed(step, rows)
        return self.assemble(Feed(*(hardware.upload(part, self.device) for part in feed)))

    def _positions(self, step: int, rows: range) -> np.ndarray:
        return (step - 1) * self.global_batch + np.arange(rows.start, rows.stop)

    def _choose(self, step: int, rows: range, bucket: int | None = None) -> Choice:
        picked = None
        if self.members:
            own, earlier = order.bucket_at(step - 1, self.split.bucket_sizes)
            members = self.members[own if bucket is None else bucket]
            turns = self._positions(earlier + 1, rows)
            picked = members[order.samples_at(turns, len(members), self.seed)]
        return choose(self.split, self._positions(step, rows), self.seed, self.settings, picked)

    def _tokens(self, captions: np.ndarray) -> int:
        return int(self.data.captions["rows"][captions].max()) - 1

    def _length(self, captions: np.ndarray) -> int:
        return min(self.longest, padded_length(self._tokens(captions)))

    def _read(self, choice: Choice, positions: np.ndarray, length: int) -> Feed:
        images = self.store.locate(choice.rows, choice.flips)
        if self.resident:
            entries, places = self.data.captions[choice.captions], np.arange(1 + length)
            real = places < entries["rows"][:, None]
            padding = len(self.resident[1]) - 1
            text, mask = np.where(real, entries["row"][:, None] + places, padding), real[:, 1:]
        else:
            images = self.store.read(images)
            padded = Text.pad(self.data.features(choice.captions), length)
            text, mask = padded.features.numpy(), padded.mask.numpy()
        arrays = images, text, mask, choice.labels, choice.flips, order.keys(positions, self.seed)
        return Feed(*(torch.from_numpy(np.ascontiguousarray(array)) for array in arrays))
