"""Batches as a function of the step: from the device's memory, or streamed from the shards."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from t2i_dist import config
from t2i_dist.data import order, prepared
from t2i_dist.data.prepared import Prepared, Split
from t2i_dist.runtime import hardware
from t2i_dist.runtime.chunks import ahead, chunks
from t2i_dist.seeds import Noise
from t2i_dist.text.features import WIDTH, Text

RESIDENT_BYTES = {"cpu": 1 << 30, "cuda": 4 << 30}  # a rank keeps no more; a larger set streams


@dataclass
class Batch:
    """One rank's rows of a step, on its device."""

    images: Tensor  # [B, C, H, W] in [-1, 1], or the method's latents
    text: Text
    labels: Tensor  # [B]; -1 where there is none, or the caption was dropped
    empty: Text  # the empty caption, in one row
    noise: Noise
    kept: dict[str, Any] = field(default_factory=dict)  # what a phase leaves for the next


class Choice(NamedTuple):
    """What some positions of a run hold."""

    rows: np.ndarray
    captions: np.ndarray
    labels: np.ndarray
    flips: np.ndarray


class Images(Protocol):
    """Rows [N, H, W, C]: uint8 pixels, or latents."""

    def __len__(self) -> int: ...

    def images(self, rows: np.ndarray) -> np.ndarray: ...


def to_signed(pixels: Tensor) -> Tensor:
    """uint8 [B, H, W, C] to float [B, C, H, W] in [-1, 1], in channels-last memory."""
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1


def to_pixels(images: Tensor) -> Tensor:
    """The inverse of `to_signed`."""
    return ((images.float() + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1)


def choose(split: Split, positions: np.ndarray, seed: int, settings: config.Data) -> Choice:
    def draw(purpose: str) -> np.ndarray:
        return order.uniform(positions, seed, purpose)

    rows = order.samples_at(positions, len(split), seed)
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


def resident_bytes(data: Prepared) -> int:
    pixels = len(data.train) * data.size**2 * data.channels
    return pixels + data.manifest["files"][prepared.FEATURES]["bytes"]


class Loader:
    """Streams, unless `keep_in_memory` has been called. The batches are the same either way.

    `latents`, if given, stand in for the pixels, with the flipped images' in a second half.
    """

    def __init__(
        self,
        split: Split,
        settings: config.Data,
        seed: int,
        global_batch: int,
        device: torch.device,
        latents: Images | None = None,
    ) -> None:
        self.split, self.data, self.settings = split, split.data, settings
        self.seed, self.global_batch, self.device = seed, global_batch, device
        self.source: Images = split if latents is None else latents
        self.workers = min(8, hardware.cores()) if settings.workers == "auto" else settings.workers
        self.empty = Text.pad(self.data.features(np.array([prepared.EMPTY_CAPTION]))).to(device)
        self.longest = int(self.data.captions["rows"].max()) - 1
        self.resident: tuple[Tensor, Tensor] | None = None  # all images, and all rows of features

    @property
    def fits(self) -> bool:
        return resident_bytes(self.data) <= RESIDENT_BYTES[self.device.type]

    def keep_in_memory(self) -> None:
        first = torch.from_numpy(self.source.images(np.arange(1)))
        images = first.new_empty((len(self.source), *first.shape[1:]), device=self.device)
        for rows in chunks(range(len(images))):
            images[rows[0] : rows[-1] + 1] = torch.from_numpy(self.source.images(rows))
        path = self.data.folder / prepared.FEATURES
        features = np.zeros((path.stat().st_size // prepared.ROW_BYTES + 1, WIDTH), np.float16)
        with path.open("rb") as file:
            file.readinto(features[:-1].data)  # the last row stays zero, for padding
        self.resident = images, torch.from_numpy(features).to(self.device)

    def steps(self, steps: range, parts: list[range]) -> Iterator[list[Batch]]:
        """For each step, a batch for each of the `parts` of the global batch."""

        def read(step: int) -> list[tuple[Choice, tuple[np.ndarray, Text] | None]]:
            return [self._read(step, rows) for rows in parts]

        found = map(read, steps) if self.resident else ahead(read, steps, self.workers)
        for step, pieces in zip(steps, found, strict=True):
            yield [
                self._send(step, rows, *piece) for rows, piece in zip(parts, pieces, strict=True)
            ]

    def batch(self, step: int, rows: range) -> Batch:
        """Steps count from 1."""
        return self._send(step, rows, *self._read(step, rows))

    def _length(self, captions: np.ndarray) -> int:
        """Long batches are padded to a multiple of 8, so that few shapes occur."""
        longest = int(self.data.captions["rows"][captions].max()) - 1
        return longest if longest < 8 else min(self.longest, -(-longest // 8) * 8)

    def _read(self, step: int, rows: range) -> tuple[Choice, tuple[np.ndarray, Text] | None]:
        """The host's part of the work, which may run in a thread."""
        positions = (step - 1) * self.global_batch + np.arange(rows.start, rows.stop)
        choice = choose(self.split, positions, self.seed, self.settings)
        if self.source is not self.split:
            choice = choice._replace(rows=choice.rows + len(self.split) * choice.flips)
        if self.resident:
            return choice, None
        text = Text.pad(self.data.features(choice.captions), self._length(choice.captions))
        return choice, (self.source.images(choice.rows), text)

    def _send(
        self, step: int, rows: range, choice: Choice, read: tuple[np.ndarray, Text] | None
    ) -> Batch:
        def upload(array: np.ndarray) -> Tensor:
            return hardware.upload(array, self.device)

        if read:
            images, text = upload(read[0]), Text(*(upload(part.numpy()) for part in read[1]))
        else:
            assert self.resident
            all_images, features = self.resident
            images = all_images.index_select(0, upload(choice.rows))
            entries = self.data.captions[choice.captions]
            places = np.arange(1 + self._length(choice.captions))
            real = places < entries["rows"][:, None]
            wanted = np.where(real, entries["row"][:, None] + places, len(features) - 1)
            gathered = features.index_select(0, upload(wanted.ravel()))
            text = Text(gathered.view(*wanted.shape, WIDTH), upload(real[:, 1:]))
        if self.source is self.split:
            if self.settings.flip:
                images = images.flip(2).where(upload(choice.flips).view(-1, 1, 1, 1), images)
            images = to_signed(images)
        else:
            images = images.permute(0, 3, 1, 2).float()
        noise = Noise.for_step(self.seed, step, self.global_batch, rows, self.device)
        return Batch(images, text, upload(choice.labels), self.empty, noise)
