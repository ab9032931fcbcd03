"""A bar on a terminal, and a plain line now and then in a log."""

import sys
import threading
from typing import Any

from tqdm import tqdm

from t2i_dist.runtime import watchdog

SECONDS_BETWEEN_LINES = 10
LINE = "{desc}: {n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left{postfix}"


class _Lines:
    """Takes tqdm's writes, which would redraw one line, and prints each as a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None: ...


class _Bar(tqdm):  # type: ignore[type-arg]
    """Each update tells the watchdog of progress, even where the bar is not shown."""

    def update(self, n: float = 1) -> bool | None:
        watchdog.beat()
        return super().update(n)


# tqdm's own lock is a semaphore: it starts a tracker process, which complains if a rank is killed.
_Bar.set_lock(threading.RLock())


def bar(
    name: str,
    total: int | None,
    unit: str,
    *,
    initial: int = 0,
    show: bool = True,
    brief: bool = False,
) -> "tqdm[Any]":
    """A `brief` bar shows only if the work takes a while, and is gone afterwards."""
    style: dict[str, Any] = {"dynamic_ncols": True, "leave": not brief, "delay": float(brief)}
    if not sys.stderr.isatty():
        every = SECONDS_BETWEEN_LINES
        style = {"file": _Lines(), "bar_format": LINE, "leave": False, "miniters": 1}
        style |= {"mininterval": every, "maxinterval": 3600, "delay": every}
    return _Bar(desc=name, total=total, unit=f" {unit}", initial=initial, disable=not show, **style)
