"""The settings that a model was trained with, and those in which several differ."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from t2i_dist.config import flatten
from t2i_dist.errors import UserError
from t2i_dist.runs import checkpoint, layout, recipes
from t2i_dist.runs.model_file import Metadata

SEED = "run.seed"
# These change how a run is named, carried out or watched, and not its model.
INCIDENTAL = (
    *("run.dir", "data.dir", "origin", "preset", "checkpoint.", "log.", "evaluate."),
    *("data.stream", "data.workers", "train.micro_batch", "engine.zero_stage", "engine.compile"),
    *("engine.graph", "engine.recompute", "engine.timeout"),
)


class Settings(NamedTuple):
    values: dict[str, Any]  # by dotted key
    experiment: dict[str, Any] | None  # the same for runs that differ only in their seed


def _config(run: Path, step: int) -> dict[str, Any]:
    """Of the checkpoint at that step if it is still there, since train.steps can change."""
    history = {each["step"]: each["config"] for each in checkpoint.history(run)}
    with suppress(UserError, OSError):  # a model file on its own has neither
        stored = history.get(step) or recipes.read_yaml(run / layout.CONFIG)
        return recipes.parse(stored).model_dump(mode="json")
    return {}


def settings_of(run: Path, metadata: Metadata) -> Settings:
    config = _config(run, metadata.step)
    own = metadata.spec.model_dump(mode="json", include={"method", "model", "sample"})
    known = {"recipe": metadata.recipe, "step": metadata.step, "set_hash": metadata.data[:12]}
    every = flatten(known | own | config)
    every |= flatten(own)  # the model file has the sampler's latest defaults
    values = {key: value for key, value in every.items() if not key.startswith(INCIDENTAL)}
    free = {SEED, "recipe"}
    if values.get("train.minutes") and metadata.finished:  # each seed then has its own length
        free |= {"step", "train.steps"}
    experiment = {key: value for key, value in values.items() if key not in free}
    return Settings(values, experiment if config else None)


def differences(settings: Sequence[Settings]) -> list[str]:
    """The keys with several values. Where a run has no such setting, that is no value."""
    found: dict[str, set[str]] = {}
    for each in settings:
        for key, value in each.values.items():
            found.setdefault(key, set()).add(repr(value))
    return [key for key, values in found.items() if len(values) > 1]


def shown(value: object) -> str:
    """As a command line would give it."""
    if isinstance(value, list):
        return ",".join(map(shown, value))
    return "-" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
