"""The `evaluate` command: from a run or a folder to scores, which a run keeps."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from t2i_dist.data.prepared import MANIFEST, Prepared, last_seen
from t2i_dist.errors import UserError
from t2i_dist.evaluation import evaluator, verdict
from t2i_dist.evaluation.evaluator import Options, Score
from t2i_dist.evaluation.folder import Folder
from t2i_dist.evaluation.subjects import Generated, Subject
from t2i_dist.inference.pipeline import Pipeline
from t2i_dist.runs import layout, model_file
from t2i_dist.runs.model_file import Metadata
from t2i_dist.runtime import files
from t2i_dist.runtime.world import World

DEFAULT_COUNT = 2000


@dataclass(frozen=True)
class Request:
    target: Path
    data: Path | None = None
    count: int | None = None
    seed: int = 0
    options: Options = field(default_factory=Options)
    sampling: Mapping[str, float | None] = field(default_factory=dict)  # changes to defaults

    @property
    def is_run(self) -> bool:
        marks = (self.target / n for n in (layout.MODEL, layout.CHECKPOINTS, layout.TENSORBOARD))
        return self.target.suffix == ".safetensors" or any(map(Path.exists, marks))


def training_set(run: Path, metadata: Metadata) -> Prepared:
    """Where the run's folder says, or where this user last trained on it."""
    places = [
        model_file.locate(run).resolve().parent / metadata.data_dir,
        *last_seen(metadata.data),
    ]
    for folder in places:
        if (folder / MANIFEST).is_file() and (
            data := Prepared(folder)
        ).fingerprint == metadata.data:
            return data
    raise UserError("The set that the model was trained on has moved. Name it with --data.")


def open_subject(request: Request, world: World) -> tuple[Subject, Prepared | None]:
    with world.together():
        if not request.target.exists():
            raise UserError(f"{request.target} does not exist. Name a run, or a folder of images.")
        data = Prepared(request.data) if request.data else None
        if request.is_run:
            pipeline = Pipeline(
                model_file.read(request.target), world.device, request.options.precision
            )
            data = data or training_set(request.target, pipeline.metadata)
            sampling = pipeline.sampling(request.sampling)
            return Generated(
                pipeline, data, request.count or DEFAULT_COUNT, sampling, request.seed
            ), data
    return Folder(request.target, data, request.count, world), data


def _identity(run: Path, data: Prepared) -> str:
    return files.fingerprint([files.seal(model_file.locate(run)), data.fingerprint])


def kept_scores(run: Path, data: Prepared) -> dict[int, dict[str, Score]]:
    """The newest scores that this very model got, by the number of sampling steps."""
    if not (run / layout.SCORES).is_file():
        return {}
    kept = json.loads((run / layout.SCORES).read_bytes())
    if kept["of"] != _identity(run, data):
        return {}
    return {int(steps): scores for steps, scores in kept["by_steps"].items()}


def score(request: Request, world: World) -> dict[str, Score]:
    """A run's folder keeps its scores for the report, unless they are for another guidance."""
    subject, data = open_subject(request, world)
    changed = {name for name, value in request.sampling.items() if value is not None}
    keeps = request.is_run and request.target.is_dir() and changed <= {"steps"}
    identity = data and keeps and _identity(request.target, data)  # before training moves on
    scores = evaluator.evaluate(subject, data, request.options, world)
    if data and "accuracy" in scores:
        unscored = [name for label, name in enumerate(data.classes) if label not in subject.labels]
        if unscored:
            world.say(f"Not scored: {len(unscored)} of the classes, such as {unscored[0]!r}.")
    if identity and data and world.leads and isinstance(subject, Generated):
        kept = kept_scores(request.target, data)
        kept.setdefault(subject.sampling.steps, {}).update(scores)
        with suppress(OSError):  # someone else's run
            files.write_json(request.target / layout.SCORES, {"of": identity, "by_steps": kept})
    return scores


def run(request: Request, out: Path | None, world: World) -> None:
    scores = score(request, world)
    world.say(verdict.table(scores))
    document: dict[str, Any] = {"subject": str(request.target), **scores}
    if (missed := verdict.missed(scores)) is not None:
        document["quality_bar"] = {"passed": not missed, "missed": missed}
    if out:
        world.first(lambda: files.write_json(out, document))
