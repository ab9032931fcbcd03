"""What the ranks must agree on between steps: signals, and whether it is time to save."""

import signal
import time
from typing import NamedTuple

import torch

from t2i_dist import signals
from t2i_dist.world import World


class Verdict(NamedTuple):
    signals: tuple[signal.Signals, ...]  # that any rank has received
    save: bool


class Watch:
    def __init__(self, minutes: float, world: World) -> None:
        self.world, self.interval = world, 60 * minutes
        self.saved()

    def saved(self) -> None:
        self.deadline = time.monotonic() + self.interval

    def poll(self) -> Verdict:
        """One small exchange between the hosts. Only rank 0's clock counts."""
        due = self.world.leads and time.monotonic() >= self.deadline
        flags = [due, *(number in signals.received for number in signals.STOPS)]
        if self.world.size > 1:
            flags = self.world.add(torch.tensor(flags, dtype=torch.int32)).tolist()
        stops = tuple(number for number, seen in zip(signals.STOPS, flags[1:], strict=True) if seen)
        return Verdict(stops, bool(flags[0] or stops))
