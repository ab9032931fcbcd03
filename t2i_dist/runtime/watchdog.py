"""Ends a rank that has stalled, with its number and its stack, so that the launcher restarts it.

Work calls `beat`, which only counts. A thread shares those counts between the ranks, since a rank
may rightly wait for as long as another makes progress, and reports to a small process of its own
(sentinel.py). That process does the killing: a stopped or deadlocked interpreter could not.
"""

import faulthandler
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from t2i_dist.runtime import sentinel, signals

if TYPE_CHECKING:
    from torch.distributed import Store

# Seconds between beats that do not count towards the time-out.
START_UP = 1800
SLOW_WORK = 6 * 3600


@dataclass
class _Progress:
    beats: int = 0
    training: bool = False
    slow_blocks: int = 0

    @property
    def allowance(self) -> float:
        if self.slow_blocks and not signals.received:
            return SLOW_WORK
        return START_UP if self.slow_blocks or not self.training else 0


_progress = _Progress()


def beat() -> None:
    """Some work has been done."""
    _progress.beats += 1


def step_done() -> None:
    """A training step has been taken. The first one ends the allowance for starting up."""
    _progress.beats += 1
    _progress.training = True


@contextmanager
def slow() -> Iterator[None]:
    """For work that may take hours without a beat: compiling, downloading or scoring."""
    _progress.slow_blocks += 1
    try:
        yield
    finally:
        beat()
        _progress.slow_blocks -= 1


def _in_collective() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_globals.get("__name__", "").startswith("torch.distributed")


def _report(pipe: IO[bytes], store: "Store | None", tick: float, done: threading.Event) -> None:
    beats, last_beat, known_total, total = _progress.beats, time.monotonic(), 0, 0
    while not done.wait(tick):
        if moved := beats != _progress.beats:
            beats, last_beat = _progress.beats, time.monotonic()
        moved |= time.monotonic() - last_beat < _progress.allowance
        if store:
            with suppress(RuntimeError):  # the store ends with its node, and so will this rank
                total = store.add("watchdog", int(moved))
            moved, known_total = moved or total != known_total, total
        idle = sentinel.WAITING if _in_collective() else sentinel.IDLE
        pipe.write(sentinel.PROGRESS if moved else idle)


@contextmanager
def watch(timeout: float, rank: int = 0, store: "Store | None" = None) -> Iterator[None]:
    """Kill this process if no rank beats for `timeout` seconds. Several ranks share a `store`."""
    _progress.training = False
    # The signal prints every thread's stack, and then kills, as it does by default.
    faulthandler.register(sentinel.SIGNAL, file=2, all_threads=True, chain=True)
    # The sentinel inherits this mask. Slurm and terminals signal every process of a job.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOPS)
    try:
        line = [sys.executable, "-I", "-S", sentinel.__file__, str(timeout), str(rank)]
        process = subprocess.Popen(line, stdin=subprocess.PIPE, bufsize=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    done, tick = threading.Event(), sentinel.tick(timeout)
    connection = store and store.clone()  # the main thread may be blocked on the store's own
    arguments = (process.stdin, connection, tick, done)
    thread = threading.Thread(target=_report, args=arguments, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with process:
            process.kill()
        faulthandler.unregister(sentinel.SIGNAL)
