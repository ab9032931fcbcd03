"""Which part of each parameter a rank holds, at each ZeRO stage.

This is the only file that reads DeepSpeed's private layout. With it, everything else can speak of
parameters by name.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn


class Piece(NamedTuple):
    """`length` elements of a flattened parameter from `start`, which lie in `flat` at `offset`."""

    name: str
    start: int
    length: int
    flat: Tensor  # one of the tensors that the optimizer steps
    offset: int

    def of(self, tensor: Tensor) -> Tensor:
        """A view of the piece in `flat`, or in its gradient."""
        return tensor.detach().view(-1)[self.offset : self.offset + self.length]

    def within(self, whole: Tensor) -> Tensor:
        """A view of the piece in a tensor of its parameter's full size."""
        return whole.view(-1)[self.start : self.start + self.length]


def held_pieces(
    engine: Any, parameters: Mapping[str, nn.Parameter], stage: int, rank: int
) -> list[Piece]:
    if stage == 0:
        return [Piece(name, 0, p.numel(), p, 0) for name, p in parameters.items()]
    pieces = []
    if stage < 3:  # all parameters end to end, cut into one partition a rank
        [flat] = engine.optimizer.single_partition_of_fp32_groups
        for name, parameter in parameters.items():
            if mapping := parameter._hp_mapping:  # type: ignore[attr-defined]
                inner, outer = mapping.lp_fragment_address, mapping.hp_fragment_address
                pieces.append(Piece(name, inner.start, inner.numel, flat, outer.start))
        return pieces
    [flat] = engine.optimizer.fp32_partitioned_groups_flat  # each parameter is padded and cut
    names = {id(parameter): name for name, parameter in parameters.items()}
    offset = 0
    for parameter in engine.optimizer.fp16_groups[0]:
        share = parameter.ds_tensor.ds_numel
        if (length := min(share, parameter.ds_numel - rank * share)) > 0:
            pieces.append(Piece(names[id(parameter)], rank * share, length, flat, offset))
        offset += share
    return pieces
