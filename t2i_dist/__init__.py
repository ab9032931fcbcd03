"""Train, sample and score text-to-image models, on a laptop or a cluster."""

from __future__ import annotations

from typing import TYPE_CHECKING

from t2i_dist.errors import UserError

if TYPE_CHECKING:
    from os import PathLike

    from t2i_dist.inference.pipeline import Pipeline

__all__ = ["UserError", "load"]


def load(run: str | PathLike[str], device: str | None = None, precision: str = "auto") -> Pipeline:
    """Open a run folder, or its `model.safetensors` alone, for generating images."""
    from t2i_dist.inference.pipeline import Pipeline  # torch takes seconds to import

    return Pipeline.load(run, device, precision)
