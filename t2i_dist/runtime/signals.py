"""Signals that ask a job to stop. The handlers only take note, and need nothing imported."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
received: set[int] = set()


def _note(number: int, frame: FrameType | None) -> None:
    received.add(number)


def listen(*numbers: signal.Signals) -> None:
    """Call before the slow imports, so that an early signal does not kill the job."""
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in numbers or STOPS:
            signal.signal(number, _note)


@contextmanager
def restored() -> Iterator[None]:
    """Undo `listen`. A signal that came too late to stop the work goes to its earlier handler."""
    handlers = {number: signal.getsignal(number) for number in STOPS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        unanswered = sorted(received)
        received.clear()
    for late in unanswered:
        signal.raise_signal(late)
