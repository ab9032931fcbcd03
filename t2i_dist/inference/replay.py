"""A sampler that turns into a CUDA graph once it has made many batches of one kind."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from t2i_dist.config import Sampling
from t2i_dist.runtime import graphs
from t2i_dist.seeds import ImageNoise, Noise
from t2i_dist.text.features import Text

BATCHES_BEFORE_CAPTURING = 8  # about twice what capturing and checking cost
MOST_NOISE = 2**28  # numbers; a graph needs all of a batch's noise before it starts
TOLERANCE = 0.02  # both run the same kernels
CPU = torch.device("cpu")

type Sampler = Callable[[Text, Text, Noise, Sampling], Tensor]
type Replay = Callable[[Text, Text, Sequence[int]], Tensor]


class _Drawn(Noise):
    """Hands out numbers that were drawn beforehand, in order."""

    def __init__(self, draws: Sequence[Tensor]) -> None:
        self.draws = iter(draws)

    def normal(self, *shape: int) -> Tensor:
        return next(self.draws)

    uniform = normal


class ReplayingSampler:
    """It keeps one graph, for the latest kind of batch that was common enough."""

    def __init__(self, sample: Sampler, device: torch.device) -> None:
        self.sample, self.device = sample, device
        self.seen: Counter[object] = Counter()
        self.kind: object = None
        self.replay: Replay | None = None

    def __call__(
        self, text: Text, negative: Text, seeds: Sequence[int], sampling: Sampling
    ) -> Tensor:
        """The texts are on the host, and the result on the device."""
        kind = sampling, text.mask.shape, negative.mask.shape
        self.seen[kind] += 1
        if self.device.type == "cuda" and self.seen[kind] == 1 + BATCHES_BEFORE_CAPTURING:
            self.kind, self.replay = kind, None
            try:
                self.replay = self._capture(text, negative, seeds, sampling)
            except RuntimeError as error:
                reason = graphs.first_line(error)
                warnings.warn(
                    f"The CUDA graph failed, so sampling is eager: {reason}", stacklevel=2
                )
        if self.replay and kind == self.kind:
            return self.replay(text, negative, seeds)
        return self._eager(text, negative, ImageNoise(seeds, self.device), sampling)

    def _eager(self, text: Text, negative: Text, noise: Noise, sampling: Sampling) -> Tensor:
        return self.sample(text.to(self.device), negative.to(self.device), noise, sampling)

    def _capture(
        self, text: Text, negative: Text, seeds: Sequence[int], sampling: Sampling
    ) -> Replay | None:
        first, stream = ImageNoise(seeds, self.device), graphs.stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            self._eager(text, negative, first, sampling)
        stream.synchronize()
        if len(seeds) * sum(math.prod(shape) for _, shape in first.history) > MOST_NOISE:
            return None

        def inputs(text: Text, negative: Text, seeds: Sequence[int]) -> list[Tensor]:
            noise = ImageNoise(seeds, CPU)
            return [*text, *negative, *(noise.draw(*draw) for draw in first.history)]

        def run(*given: Tensor) -> Tensor:
            return self.sample(Text(*given[:2]), Text(*given[2:4]), _Drawn(given[4:]), sampling)

        graph = graphs.Graph(run, inputs(text, negative, seeds), self.device)
        for turn in (1, 2):  # other captions and other noise, so that anything frozen shows
            others = Text(*(part.roll(turn, 0) for part in text))
            shifted = [seed ^ turn for seed in seeds]
            expected = self._eager(others, negative, ImageNoise(shifted, self.device), sampling)
            gap = graphs.relative_gap(graph(*inputs(others, negative, shifted)), expected)
            if gap > TOLERANCE:
                raise RuntimeError(f"its images differed from the eager sampler's by {gap:.0%}")
        return lambda *batch: graph(*inputs(*batch)).clone()
