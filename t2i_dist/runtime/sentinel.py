"""The watchdog's process: `sentinel.py TIMEOUT RANK` kills its parent when progress stops.

It reads the parent's reports, a byte each, from its input. It imports only the standard library.
"""

import os
import select
import signal
import sys
import time

PROGRESS, IDLE, WAITING = b"+", b"-", b"?"  # the last is idle inside a collective
SIGNAL = signal.SIGALRM
TICKS_OF_GRACE = 10


def tick(timeout: float) -> float:
    """The seconds between two reports."""
    return min(timeout / 10, 2)


def wait_for_stall(parent: int, timeout: float) -> bytes | None:
    """The last report before a stall, or None if the parent has ended."""
    idle, last, period = 0.0, IDLE, tick(timeout)
    # A rank that waits for the others gets longer, so that the one at fault is named first.
    while idle < timeout + TICKS_OF_GRACE * period * (last == WAITING):
        start = time.monotonic()
        reports = os.read(0, 4096) if select.select([0], [], [], period)[0] else None
        if reports == b"" or os.getppid() != parent:
            return None
        idle += min(time.monotonic() - start, period)  # not the time that the job was suspended
        if reports:
            idle, last = 0 if PROGRESS in reports else idle, reports[-1:]
    return last


def main(timeout: float, rank: str) -> None:
    parent = os.getppid()
    if (last := wait_for_stall(parent, timeout)) is None:
        return
    problem = "has waited for another rank" if last == WAITING else "has made no progress"
    print(
        f"Error: Rank {rank} on {os.uname().nodename} {problem} for {timeout:g} s "
        "(engine.timeout), and is being killed. Its stack:",
        file=sys.stderr,
        flush=True,
    )
    os.kill(parent, SIGNAL)
    os.kill(parent, signal.SIGCONT)  # a stopped process must run to print its stack
    deadline = time.monotonic() + 5
    while os.getppid() == parent:
        if time.monotonic() > deadline:
            return os.kill(parent, signal.SIGKILL)
        time.sleep(0.05)


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2])
