"""An image store of latents, encoded once for all the runs that use the same codec on a set."""

import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from t2i_dist.data.batch import to_signed
from t2i_dist.data.prepared import Split, read_spans
from t2i_dist.errors import UserError
from t2i_dist.runtime import files, hardware, progress
from t2i_dist.runtime.chunks import chunks
from t2i_dist.runtime.world import World


def _checksums(latents: np.ndarray, places: np.ndarray) -> list[int]:
    """Seeded by the place, so that a record which has moved fails too."""
    rows = zip(latents, places.tolist(), strict=True)
    return [zlib.crc32(row.tobytes(), place + 1) for row, place in rows]


class Latents:
    """One file of records: float16 [H, W, C] and a CRC-32. With `flip`, the mirrors follow."""

    def __init__(
        self, path: Path, encode: Callable[[Tensor], Tensor], split: Split, flip: bool, world: World
    ) -> None:
        """A collective: the ranks share the encoding, unless the file is there already."""
        self.path, self.encode, self.split, self.world = path, encode, split, world
        self.count = len(split) * (1 + flip)
        shape = self._encode(np.arange(1)).shape[1:]
        self.record = np.dtype([("latents", "<f2", shape), ("checksum", "<u4")])
        size = self.count * self.record.itemsize
        if not world.first(lambda: path.is_file() and path.stat().st_size == size):
            self._write()

    @torch.no_grad()
    def _encode(self, places: np.ndarray) -> np.ndarray:
        pixels, mirrored = self.split.images(places % len(self.split)), places >= len(self.split)
        pixels[mirrored] = pixels[mirrored, :, ::-1]
        latents = self.encode(to_signed(hardware.upload(pixels, self.world.device)))
        return latents.permute(0, 2, 3, 1).half().cpu().numpy()

    def _write(self) -> None:
        world = self.world
        draft = world.gather(files.draft_of(self.path))[0]
        share = world.share(self.count)
        at_once = hardware.inference_batch(world.device, self.split.data.shape.pixels)
        try:
            world.first(draft.touch)
            bar = progress.bar("Encoding", len(share), "images", show=world.leads)
            with world.together(), bar, draft.open("r+b") as file:
                file.seek(share.start * self.record.itemsize)
                for places in chunks(share, at_once):
                    records = np.empty(len(places), self.record)
                    records["latents"] = self._encode(places)
                    records["checksum"] = _checksums(records["latents"], places)
                    file.write(records.tobytes())
                    bar.update(len(places))
            world.first(lambda: files.commit(draft, self.path))
        finally:
            if world.leads:
                draft.unlink(missing_ok=True)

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
                return records["latents"].copy()
        raise UserError(f"{self.path} is damaged. Delete it, and the next start makes it again.")

    def to_input(self, stored: Tensor, flips: Tensor) -> Tensor:
        return stored.permute(0, 3, 1, 2).float()
