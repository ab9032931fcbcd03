"""The `evaluate` command: from a run or a folder to scores, which a run keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from t2i_dist.data.prepared import Prepared
from t2i_dist.errors import UserError
from t2i_dist.evaluation import evaluator, kept, verdict
from t2i_dist.evaluation.evaluator import Options, Score
from t2i_dist.evaluation.folder import Folder
from t2i_dist.evaluation.subjects import Generated, Subject
from t2i_dist.inference.pipeline import Pipeline
from t2i_dist.runs import layout, model_file, training_set
from t2i_dist.runs.model_file import ModelFile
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


def _score(
    subject: Subject, data: Prepared | None, options: Options, world: World
) -> dict[str, Score]:
    scores = evaluator.evaluate(subject, data, options, world)
    if data and "accuracy" in scores:
        scored = subject.labels[: scores["accuracy"]["images"]]
        if unscored := [name for label, name in enumerate(data.classes) if label not in scored]:
            world.say(f"Not scored: {len(unscored)} of the classes, such as {unscored[0]!r}.")
    return scores


def score_model(
    model: ModelFile, data: Prepared, request: Request, world: World
) -> dict[str, Score]:
    """A run's folder keeps the scores, for the report."""
    with world.together():
        pipeline = Pipeline(model, world.device, request.options.precision)
        sampling, count = pipeline.sampling(request.sampling), request.count or DEFAULT_COUNT
        subject = Generated(pipeline, data, count, sampling, request.seed)
    if not len(data.test):
        world.say(f"{data.folder} has no test image, so the prompts are training captions.")
    scores = _score(subject, data, request.options, world)
    if world.leads and request.target.is_dir():
        evaluation = kept.Evaluation(
            weights=model.fingerprint,
            step=model.metadata.step,
            data=data.fingerprint,
            count=count,
            sampling=sampling,
            seed=request.seed,
            precision=request.options.precision,
            scores=scores,
        )
        kept.store(request.target, evaluation)
    return scores


def score(request: Request, world: World) -> dict[str, Score]:
    target = request.target
    with world.together():
        if not target.exists():
            raise UserError(f"{target} does not exist. Name a run, or a folder of images.")
        data = Prepared(request.data) if request.data else None
        if model := model_file.read(target) if request.is_run else None:
            data = data or training_set.require(target, model.metadata)
    if model and data:
        return score_model(model, data, request, world)
    return _score(Folder(target, data, request.count, world), data, request.options, world)


def run(request: Request, out: Path | None, world: World) -> None:
    scores = score(request, world)
    world.say(verdict.table(scores))
    document: dict[str, Any] = {"subject": str(request.target), **scores}
    if judged := verdict.judge(scores):
        document["quality_bar"] = judged
    if out:
        world.first(lambda: files.write_json(out, document))
