"""The moving average of a network's weights, which is what a run exports and samples from."""

from collections.abc import Mapping

import torch
from torch import Tensor


def weight_at(step: int, span: float) -> float:
    """The newest weights' share, for an average over about the last `span` of the steps so far."""
    return 1 / (1 + span * (step - 1))


class Ema:
    """Of a rank's pieces of the weights, and of BatchNorm's statistics, in one flat tensor."""

    def __init__(
        self, weights: Mapping[str, Tensor], buffers: Mapping[str, Tensor], device: torch.device
    ) -> None:
        self.statistics = {name: b for name, b in buffers.items() if ".running_" in name}
        moving = {**weights, **self.statistics}
        self.sources = [torch.zeros(0, device=device), *moving.values()]  # a rank may hold none
        self.flat = torch.cat(self.sources)
        # On a CPU, a fresh block of that size would cost page faults in every step.
        self.scratch = torch.empty_like(self.flat) if self.flat.is_cpu else None
        sizes = [tensor.numel() for tensor in moving.values()]
        self.tensors = dict(zip(moving, self.flat.split(sizes), strict=True))

    def update(self, weight: Tensor) -> None:
        for name, statistic in self.statistics.items():  # a skipped step's forward pass moved them
            torch.where(statistic.isfinite(), statistic, self.tensors[name], out=statistic)
        self.flat.lerp_(torch.cat(self.sources, out=self.scratch), weight)
