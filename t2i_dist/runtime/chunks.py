"""Working through more than fits in memory, a bounded piece at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np


def chunks(rows: range, size: int = 2048) -> Iterator[np.ndarray]:
    for start in range(rows.start, rows.stop, size):
        yield np.arange(start, min(start + size, rows.stop))


def ahead[A, B](work: Callable[[A], B], items: Iterable[A], workers: int) -> Iterator[B]:
    """`map` in threads, in order, with few results waiting. The codecs release the GIL."""
    pool = ThreadPoolExecutor(workers)
    waiting: deque[Future[B]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
