"""A folder of images to score: in any layout that `prepare` reads, or with no captions at all."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from t2i_dist import seeds
from t2i_dist.data.decoding import BadImage, open_image
from t2i_dist.data.images import Frame, conform
from t2i_dist.data.options import parse_colour
from t2i_dist.data.phrasings import aliases
from t2i_dist.data.prepared import NO_LABEL, Prepared
from t2i_dist.data.readers import Uncaptioned, open_source
from t2i_dist.data.readers.source import MASK, Picture
from t2i_dist.errors import UserError
from t2i_dist.runtime.world import World

LARGEST_SIDE = 512


class Item(NamedTuple):
    name: str
    image: Picture
    caption: str = ""
    label: str = ""


def label_of(text: str, classes: Sequence[str]) -> int:
    """The one class that a text names: as a whole, or else as a word."""
    if text in classes:
        return classes.index(text)
    named = [
        label
        for label, name in enumerate(classes)
        if any(re.search(rf"(?<!\w){re.escape(a)}(?!\w)", text, re.I) for a in aliases(name))
    ]
    return named[0] if len(named) == 1 else NO_LABEL


def _items(path: Path) -> list[Item]:
    try:
        source = open_source(path)
    except Uncaptioned:
        source = open_source(path, caption="")
    items = []
    for record in source.records():
        label = "" if record.label is None else source.classes[record.label]
        if record.fault != MASK:
            items.append(Item(record.name, record.image, (*record.captions, label)[0], label))
    return items


@contextmanager
def _reading(item: Item) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise UserError(f"{item.name} cannot be scored: {error}. Mend or remove it.") from None


def _side(item: Item) -> int:
    with _reading(item), open_image(item.image) as image:
        return min(*image.size, LARGEST_SIDE)


def _frame(items: list[Item], data: Prepared | None) -> Frame:
    if data is None:
        side = max(map(_side, items))
        return Frame((side, side), 3)
    background = parse_colour(data.manifest["background"])
    return Frame(data.shape.sides, data.shape.channels, data.manifest["fit"], background)


class Folder:
    """The images get an order that depends on their contents alone; the first `count` are scored.

    They are resized as the images of `data` were, or without it to the size of the largest.
    """

    batch_size = 128

    def __init__(self, path: Path, data: Prepared | None, count: int | None, world: World) -> None:
        with world.together():
            items = _items(path)
            self.frame = _frame(items, data)
            own = [
                hashlib.sha256(self._read(items[row]).tobytes() + items[row].caption.encode())
                for row in world.share(len(items))
            ]
        seen: Counter[str] = Counter()
        keys = []
        for digests in world.gather([digest.hexdigest() for digest in own]):
            for digest in digests:
                keys.append(seeds.derive(digest, seen[digest]))  # copies must not lie together
                seen[digest] += 1
        self.items = [items[row] for row in np.argsort(keys)[:count]]
        self.count = len(self.items)
        self.captioned = all(item.caption for item in self.items)
        texts = [item.label or item.caption for item in self.items]
        labels = {text: label_of(text, data.classes if data else ()) for text in set(texts)}
        self.labels = np.array([labels[text] for text in texts])

    def _read(self, item: Item) -> np.ndarray:
        with _reading(item):
            return conform(item.image, self.frame).pixels

    def pixels(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(np.stack([self._read(self.items[row]) for row in rows]))

    def captions(self, rows: np.ndarray) -> list[str]:
        return [self.items[row].caption for row in rows]
