"""What the ranks must agree on between steps: signals, and whether it is time to save or log."""

import signal
import time
from itertools import compress
from typing import NamedTuple

import torch

from t2i_dist.runtime import signals
from t2i_dist.runtime.world import World


class Verdict(NamedTuple):
    signals: tuple[signal.Signals, ...]  # that any rank has received
    save: bool
    log: bool


class Watch:
    def __init__(self, minutes: float, world: World) -> None:
        self.world, self.interval = world, 60 * minutes
        self.saved()

    def saved(self) -> None:
        self.deadline = time.monotonic() + self.interval

    def poll(self, log: bool) -> Verdict:
        """One small exchange between the hosts. Only rank 0's clocks count."""
        timers = [self.world.leads and due for due in (time.monotonic() >= self.deadline, log)]
        flags = [*timers, *(number in signals.received for number in signals.STOPS)]
        if self.world.size > 1:
            flags = self.world.add(torch.tensor(flags, dtype=torch.int32)).tolist()
        save, log, *seen = map(bool, flags)
        stops = tuple(compress(signals.STOPS, seen))
        return Verdict(stops, save or bool(stops), log)
