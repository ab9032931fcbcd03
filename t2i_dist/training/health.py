"""Noticing that a run has diverged, before its state replaces a healthy checkpoint."""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping

import numpy as np

from t2i_dist.errors import SharedError

SKIPPED_LIMIT = 10  # non-finite steps in a row that stop the run
HIGH_LOSS = 100  # times the first step's loss, or times 1 if that was lower
WINDOW = 50  # steps; a diverging loss is high on some batches, and ordinary on others
HIGH_LIMIT = 25  # high losses in the window that stop the run; from fewer it may recover
UNFIT_TO_SAVE = 3  # the limit for both kinds of bad step, when the state is about to be saved
COLLAPSED = 0.01  # the samples' spread, as a share of real images'
BLANK = 0.1  # the samples' contrast, likewise
BLANK_STEPS = 500  # after warm-up, for which a network may still draw nothing


class Diverged(SharedError):
    """The message says what happened. The job adds what is kept, and what to try."""


class Health:
    """It sees each step's metrics when they are logged, so it costs a step nothing."""

    def __init__(self, tell: Callable[[str], None], first_loss: float | None) -> None:
        self.tell, self.first_loss = tell, first_loss
        self.skipped_in_a_row: Counter[str] = Counter()
        self.recent: deque[float] = deque(maxlen=WINDOW)  # each step's loss if high, or else 0

    def check(self, steps: Mapping[int, Mapping[str, float]], saving: bool, forced: bool) -> None:
        """Takes the newest steps' metrics, which are the same on all ranks.

        A save is `forced` at the last step and on a signal. Any other can wait: see `spiking`.
        """
        for step, metrics in steps.items():
            self._count_skipped(step, metrics)
            loss = sum(abs(value) for name, value in metrics.items() if name.startswith("loss/"))
            if math.isfinite(loss):
                self.first_loss = loss if self.first_loss is None else self.first_loss
                high = loss > HIGH_LOSS * max(1, self.first_loss)
                self.recent.append(loss * high)
        stopped = f"Stopped at step {max(steps):,}"
        if np.count_nonzero(self.recent) >= (UNFIT_TO_SAVE if forced else HIGH_LIMIT):
            raise Diverged(
                f"{stopped}: training diverged. "
                f"The loss rose from {self.first_loss:.3g} to {max(self.recent):.3g}."
            )
        limit = UNFIT_TO_SAVE if saving else SKIPPED_LIMIT
        if max(self.skipped_in_a_row.values(), default=0) >= limit:
            raise Diverged(f"{stopped}: the loss or its gradient is no longer finite.")

    @property
    def spiking(self) -> bool:
        """Whether a recent loss was high, or the last step was skipped."""
        return any(self.recent) or any(self.skipped_in_a_row.values())

    def _count_skipped(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            kind, _, network = name.partition("/")
            if kind == "gradient_norm":
                skipped = 0 if math.isfinite(value) else self.skipped_in_a_row[network] + 1
                self.skipped_in_a_row[network] = skipped
                if skipped == 1:
                    self.tell(f"Step {step} of the {network} was not finite, and was skipped.")


def collapsed(made: np.ndarray, real: np.ndarray, steps_after_warmup: int) -> bool:
    """Whether samples [N, H, W, C] are all one image, though the real images differ.

    An untrained network's images are alike too, but they are blank, and not pure black or white.
    """

    def deviation(images: np.ndarray, axes: int | tuple[int, int]) -> float:
        return math.sqrt(images.var(axes, np.float32).mean())

    blank = deviation(made, (1, 2)) <= BLANK * max(deviation(real, (1, 2)), deviation(real, 0))
    saturated = np.isin(made, (0, 255)).mean() > 0.5
    if blank and not saturated and steps_after_warmup <= BLANK_STEPS:
        return False
    return deviation(made, 0) < COLLAPSED * deviation(real, 0)
