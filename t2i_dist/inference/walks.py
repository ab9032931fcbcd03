"""Interpolation between two prompts or two seeds. It changes only a method's inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from t2i_dist.errors import UserError
from t2i_dist.seeds import ImageNoise, Noise
from t2i_dist.text.features import Features

FRAMES = 9


@dataclass(frozen=True)
class Walk:
    """Where a walk ends. None keeps what it starts with."""

    to_prompt: str | None
    to_seed: int | None
    frames: int  # with both ends

    def __post_init__(self) -> None:
        if self.to_prompt is None and self.to_seed is None:
            raise UserError("A walk needs an end: --to-prompt or --to-seed (to_prompt, to_seed).")
        if not isinstance(self.frames, int | np.integer) or self.frames < 2:
            raise UserError(f"A walk has 2 frames or more, and not {self.frames!r}.")

    def share(self, frame: int) -> float:
        """Of the way that lies behind that frame."""
        return frame / (self.frames - 1)

    def ends(self, prompts: Sequence[str]) -> list[str]:
        return [prompt if self.to_prompt is None else self.to_prompt for prompt in prompts]

    def captions(self, prompt: str) -> list[str]:
        """For each frame, the nearer prompt."""
        [end] = self.ends([prompt])
        return [end if self.share(frame) > 0.5 else prompt for frame in range(self.frames)]

    def title(self, prompt: str) -> str:
        return prompt if self.to_prompt is None else f"{prompt} -> {self.to_prompt}"


def blend(start: Features, end: Features, share: float) -> Features:
    """Both captions are first stretched to a length between theirs, so that their ends line up."""
    tokens = round((1 - share) * len(start) + share * len(end)) - 1

    def stretched(caption: Features) -> np.ndarray:
        rows = np.linspace(1, len(caption) - 1, tokens).round().astype(int)
        return caption[[0, *rows]].astype(np.float32)

    return ((1 - share) * stretched(start) + share * stretched(end)).astype(np.float16)


class BlendedNoise(Noise):
    """Each row lies on the arc between two seeds' noise.

    Along a straight line the variance would fall to a half, and the middle frames would fade.
    """

    def __init__(
        self,
        starts: Sequence[int],
        ends: Sequence[int],
        shares: Sequence[float],
        device: torch.device,
    ) -> None:
        self.start, self.end = ImageNoise(starts, device), ImageNoise(ends, device)
        moves = torch.tensor([start != end for start, end in zip(starts, ends, strict=True)])
        self.angles = (math.pi / 2 * torch.tensor(shares) * moves).to(device)

    def normal(self, *shape: int) -> Tensor:
        angles = self.angles.view(-1, *[1] * len(shape))
        return angles.cos() * self.start.normal(*shape) + angles.sin() * self.end.normal(*shape)

    def uniform(self, *shape: int) -> Tensor:
        later = self.angles.view(-1, *[1] * len(shape)) > math.pi / 4
        return torch.where(later, self.end.uniform(*shape), self.start.uniform(*shape))
