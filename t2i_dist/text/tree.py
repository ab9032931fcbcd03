"""Captions as a tree of their beginnings.

CLIP's text tower is causal: a token's features depend on the tokens before it, and on no others.
Captions that begin alike can therefore share the work, up to where they part.
"""

from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from typing import NamedTuple

import torch
from torch import Tensor


class Tree(NamedTuple):
    """N nodes, each the last token of a distinct beginning, for B captions of up to L tokens."""

    tokens: Tensor  # [N]
    depths: Tensor  # [N]: the token's place in its caption
    owners: Tensor  # [N]: a caption that passes through the node
    paths: Tensor  # [B, L]: each caption's nodes; a short one repeats its last

    @classmethod
    def of(cls, captions: Sequence[Sequence[int]], device: torch.device) -> "Tree":
        longest = max(map(len, captions))
        children: dict[tuple[int, int], int] = {}
        nodes: list[tuple[int, int, int]] = []
        paths = []
        for owner, caption in enumerate(captions):
            node, path = -1, []
            for depth, token in enumerate(caption):
                node = children.setdefault((node, token), len(nodes))
                if node == len(nodes):
                    nodes.append((token, depth, owner))
                path.append(node)
            paths.append(path + [node] * (longest - len(path)))
        tokens, depths, owners = torch.tensor(nodes, device=device).T
        return cls(tokens, depths, owners, torch.tensor(paths, device=device))


def batches(captions: Sequence[Sequence[int]], most: int) -> Iterator[list[int]]:
    """The captions' places, sorted so that like beginnings meet. `most` counts padding too."""
    batch: list[int] = []
    longest = 0
    for place in sorted(range(len(captions)), key=lambda place: tuple(captions[place])):
        longest = max(longest, len(captions[place]))
        if batch and (len(batch) + 1) * longest > most:
            yield batch
            batch, longest = [], len(captions[place])
        batch.append(place)
    if batch:
        yield batch


def by_length(captions: Sequence[Sequence[int]], most: int) -> Iterator[Sequence[int]]:
    """The captions' places, in batches of one length, which need no padding."""
    ordered = sorted(range(len(captions)), key=lambda place: len(captions[place]))
    for length, places in groupby(ordered, key=lambda place: len(captions[place])):
        yield from batched(places, max(1, most // length))
