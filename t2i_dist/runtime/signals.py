"""Signals that ask a job to stop. The handlers only take note, and need nothing imported."""

import signal
from types import FrameType

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
received: set[int] = set()


def _note(number: int, frame: FrameType | None) -> None:
    received.add(number)


def listen(*numbers: signal.Signals) -> None:
    """Call before the slow imports, so that an early signal does not kill the job."""
    for number in numbers or STOPS:
        signal.signal(number, _note)
