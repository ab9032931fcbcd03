"""Images encoded once, for a method that trains on codes. They are read as pixels would be."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from t2i_dist.data.loader import to_signed
from t2i_dist.data.prepared import Split, read_spans
from t2i_dist.runtime import files, hardware, progress
from t2i_dist.runtime.chunks import chunks
from t2i_dist.runtime.world import World


class Latents:
    """float16 rows [H, W, C] in one file: the split's images, then with `flip` their mirrors."""

    def __init__(
        self, path: Path, encode: Callable[[Tensor], Tensor], split: Split, flip: bool, world: World
    ) -> None:
        @torch.no_grad()
        def codes(rows: np.ndarray) -> np.ndarray:
            pixels = split.images(rows % len(split))
            pixels[rows >= len(split)] = pixels[rows >= len(split), :, ::-1]
            found = encode(to_signed(hardware.upload(pixels, world.device)))
            return found.permute(0, 2, 3, 1).half().cpu().numpy()

        self.path, self.count = path, len(split) * (1 + flip)
        self.shape = codes(np.arange(1)).shape[1:]
        self.row_bytes = 2 * math.prod(self.shape)
        if world.first(
            lambda: path.is_file() and path.stat().st_size == self.count * self.row_bytes
        ):
            return
        draft = world.gather(files.draft_of(path))[0]
        world.first(draft.touch)
        share = world.share(self.count)
        bar = progress.bar("Encoding", len(share), "images", show=world.leads)
        with world.together(), bar, draft.open("r+b") as file:
            file.seek(share.start * self.row_bytes)
            for rows in chunks(share, hardware.inference_batch(world.device, split.data.size)):
                file.write(codes(rows).tobytes())
                bar.update(len(rows))
        world.first(lambda: files.commit(draft, path))

    def __len__(self) -> int:
        return self.count

    def images(self, rows: np.ndarray) -> np.ndarray:
        spans = read_spans(self.path, rows * self.row_bytes, np.full(len(rows), self.row_bytes))
        return np.frombuffer(bytearray().join(spans), np.float16).reshape(-1, *self.shape)
