"""torchrun for the launch scripts, with time for the ranks to save when a signal stops it.

torchrun kills them after 30 s, and torch 2.11 has no option to change that.
"""

import signal

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import PContext

SECONDS_TO_SAVE = 600
_close = PContext.close


def _close_patiently(
    self: PContext, death_sig: signal.Signals | None = None, timeout: int = 0
) -> None:
    _close(self, death_sig, SECONDS_TO_SAVE)


if __name__ == "__main__":
    PContext.close = _close_patiently  # type: ignore[method-assign]
    run.main()
