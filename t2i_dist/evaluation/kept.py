"""The scores that a run's folder keeps for the report: a file for each evaluation."""

import time
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from t2i_dist.config import Sampling, Section
from t2i_dist.evaluation.evaluator import Score
from t2i_dist.runs import layout
from t2i_dist.runtime import files


class Evaluation(Section):
    weights: str  # the model's fingerprint
    step: int
    data: str  # the set's fingerprint
    count: int
    sampling: Sampling
    seed: int
    precision: str
    scores: dict[str, Score]
    when: float = Field(default_factory=time.time)


def store(run: Path, evaluation: Evaluation) -> None:
    """It replaces only an evaluation of the same thing by the same metrics and networks."""
    values = evaluation.model_dump(mode="json")
    networks = {name: score["network"] for name, score in evaluation.scores.items()}
    key = files.fingerprint(values | {"scores": networks, "when": None})[:16]
    path = run / layout.SCORES / f"{layout.step_name(evaluation.step)}-{key}.json"
    with suppress(OSError):  # someone else's run
        files.write_checked_json(path, values)


def recall(run: Path) -> list[Evaluation]:
    """Oldest first. Damaged files are passed over, so their scores are computed again."""
    found = []
    for path in (run / layout.SCORES).glob("step-*.json"):
        with suppress(ValueError, OSError):
            found.append(Evaluation.model_validate(files.read_checked_json(path)))
    return sorted(found, key=lambda evaluation: evaluation.when)
