"""What the ranks must agree on between steps: signals, and whether it is time to save or log."""

import signal
import time
from itertools import compress
from typing import NamedTuple

import torch

from t2i_dist.runtime import signals
from t2i_dist.runtime.world import World

LONGEST_SILENCE = 5.0  # seconds; slow steps are shown before `log.every` of them have passed
STEPS_A_POLL = 4


class Requests(NamedTuple):
    signals: tuple[signal.Signals, ...]  # that any rank has received
    save: bool
    log: bool


class Timers:
    def __init__(self, minutes: float, world: World, replays: bool) -> None:
        """Where a step is one graph's replay, an exchange would be most of the host's work."""
        self.world, self.interval = world, 60 * minutes
        self.every = STEPS_A_POLL if replays and world.size > 1 else 1
        self.saved()
        self.logged()

    def saved(self) -> None:
        self.next_save = time.monotonic() + self.interval

    def logged(self) -> None:
        self.next_log = time.monotonic() + LONGEST_SILENCE

    def poll(self, step: int) -> Requests:
        """One small exchange between the hosts. Only rank 0's clocks count."""
        if step % self.every:
            return Requests((), False, False)
        timers = [
            self.world.leads and time.monotonic() >= t for t in (self.next_save, self.next_log)
        ]
        flags = [*timers, *(number in signals.received for number in signals.STOPS)]
        if self.world.size > 1:
            flags = self.world.add(torch.tensor(flags, dtype=torch.int32)).tolist()
        save, log, *seen = map(bool, flags)
        stops = tuple(compress(signals.STOPS, seen))
        return Requests(stops, save, log)
