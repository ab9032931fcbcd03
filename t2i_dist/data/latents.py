"""An image store of latents, encoded once for all the runs that use the same codec on a set."""

import math
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from t2i_dist.data.batch import to_signed
from t2i_dist.data.prepared import Split, read_spans
from t2i_dist.errors import UserError
from t2i_dist.runtime import files, filling, hardware
from t2i_dist.runtime.chunks import ahead
from t2i_dist.runtime.world import World

PIXELS_A_GROUP = 2**22


def _checksums(latents: np.ndarray, places: np.ndarray) -> list[int]:
    """Seeded by the place, so that a record which has moved fails too."""
    rows = zip(latents, places.tolist(), strict=True)
    return [zlib.crc32(row.tobytes(), place + 1) for row, place in rows]


class Latents:
    """One file of records: float16 [H, W, C] and a CRC-32. With `flip`, the mirrors follow.

    Where buckets differ in size, the smaller ones' values are padded with zeros.
    """

    def __init__(
        self, path: Path, encode: Callable[[Tensor], Tensor], split: Split, flip: bool, world: World
    ) -> None:
        """A collective: the ranks share the encoding, unless the file is there already."""
        self.path, self.encode, self.split, self.world = path, encode, split, world
        self.count, data = len(split) * (1 + flip), split.data
        blanks = (np.zeros((1, *sides, data.shape.channels), np.uint8) for sides in data.buckets)
        with world.together():
            self.shapes = [self._encode(blank).shape[1:] for blank in blanks]
        values = max(map(math.prod, self.shapes))
        self.record = np.dtype([("latents", "<f2", values), ("checksum", "<u4")])
        self.size = self.count * self.record.itemsize
        if not world.first(self._is_whole):
            self._write()

    def _is_whole(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.size

    @torch.no_grad()
    def _encode(self, pixels: np.ndarray) -> np.ndarray:
        latents = self.encode(to_signed(hardware.upload(pixels, self.world.device)))
        return latents.permute(0, 2, 3, 1).half().cpu().numpy()

    def _pixels(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pixels, mirrored = (
            self.split.own_images(places % len(self.split)),
            places >= len(self.split),
        )
        pixels[mirrored] = pixels[mirrored, :, ::-1]
        return places, pixels

    def _records(self, places: np.ndarray) -> bytes:
        """Of consecutive places. Threads decode the next images while the codec works."""
        records, buckets = np.zeros(len(places), self.record), self._buckets(places)
        at_once = hardware.inference_batch(self.world.device, self.split.data.shape.pixels)
        alike = (places[buckets == bucket] for bucket in np.unique(buckets))
        batches = (part for own in alike for part in np.array_split(own, -(-len(own) // at_once)))
        for batch, pixels in ahead(self._pixels, batches, hardware.own_cores()):
            latents = self._encode(pixels).reshape(len(batch), -1)
            records["latents"][batch - places[0], : latents.shape[1]] = latents
        records["checksum"] = _checksums(records["latents"], places)
        return records.tobytes()

    def _buckets(self, places: np.ndarray) -> np.ndarray:
        return self.split.buckets[places % len(self.split)]

    def _write(self) -> None:
        """The runs of a sweep may start together, so one writes while the others wait."""
        draft, journal, lock = (
            self.path.with_name(f".{self.path.stem}.{kind}") for kind in ("partial", "done", "lock")
        )
        each = max(1, PIXELS_A_GROUP // self.split.data.shape.pixels)
        groups = [range(n, min(n + each, self.count)) for n in range(0, self.count, each)]

        def begin() -> bool:
            held.enter_context(files.lock(lock))
            held.callback(lock.unlink, missing_ok=True)
            if not self._is_whole():
                needed = filling.unwritten({draft: self.size})
                filling.check_room(self.path.parent, needed, "The latents take")
            return not self._is_whole()

        def make(number: int) -> filling.Group:
            places = groups[number]
            return {draft: (places.start * self.record.itemsize, self._records(np.array(places)))}

        with ExitStack() as held:
            if self.world.first(begin):
                counts, names = list(map(len, groups)), ("Latents", "images")
                filling.fill({draft: self.size}, journal, counts, make, names, self.world)
                self.world.first(lambda: files.commit(draft, self.path))
                self.world.first(journal.unlink)

    def __len__(self) -> int:
        return self.count

    def locate(self, rows: np.ndarray, flips: np.ndarray) -> np.ndarray:
        return rows + len(self.split) * flips

    def read(self, places: np.ndarray) -> np.ndarray:
        size = self.record.itemsize
        spans = read_spans(self.path, places * size, np.full(len(places), size))
        if all(len(span) == size for span in spans):
            records = np.frombuffer(b"".join(spans), self.record)
            if records["checksum"].tolist() == _checksums(records["latents"], places):
                shape = self.shapes[self._buckets(places[:1])[0]]
                return records["latents"][:, : math.prod(shape)].reshape(-1, *shape).copy()
        raise UserError(f"{self.path} is damaged. Delete it, and the next start makes it again.")

    def to_input(self, stored: Tensor, flips: Tensor) -> Tensor:
        return stored.permute(0, 3, 1, 2).float()


class StandIns(Latents):
    """Random latents of the right shapes, for timing steps without encoding the set."""

    def _is_whole(self) -> bool:
        return True

    def read(self, places: np.ndarray) -> np.ndarray:
        shape = len(places), *self.shapes[self._buckets(places[:1])[0]]
        return np.random.default_rng(0).standard_normal(shape, np.float32).astype(np.float16)
