"""Whether a run can go on, judged from its metrics."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

from t2i_dist.errors import SharedError

GIVE_UP_AFTER = 10  # skipped steps in a row
UNFIT_TO_SAVE = 3  # likewise: such a state must not push good checkpoints out


class Health:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self.tell = tell
        self.skipped_in_a_row: Counter[str] = Counter()

    def check(self, steps: Mapping[int, Mapping[str, float]], saving: bool) -> None:
        """Takes the metrics of the newest steps, which are the same on all ranks."""
        for step, metrics in steps.items():
            for name, value in metrics.items():
                kind, _, network = name.partition("/")
                if kind != "gradient_norm":
                    continue
                skipped = 0 if math.isfinite(value) else self.skipped_in_a_row[network] + 1
                self.skipped_in_a_row[network] = skipped
                if skipped == 1:
                    self.tell(f"Step {step} of the {network} was not finite, and was skipped.")
        limit = UNFIT_TO_SAVE if saving else GIVE_UP_AFTER
        if max(self.skipped_in_a_row.values(), default=0) >= limit:
            raise SharedError(
                f"Stopped at step {max(steps)}: the loss or its gradient is no longer finite. "
                "No such step changed the weights or was saved.\n"
                "Start a new run with a lower optim.lr, or with engine.precision=fp32."
            )
