"""The `evaluate` command: from a run or a folder to scores, which a run keeps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from t2i_dist import formats
from t2i_dist.data.prepared import Prepared
from t2i_dist.errors import UserError
from t2i_dist.evaluation import evaluator, kept, verdict
from t2i_dist.evaluation.evaluator import Evaluator, Options, Score
from t2i_dist.evaluation.folder import Folder
from t2i_dist.evaluation.kept import Evaluation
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
        is_model = self.target.suffix == ".safetensors" or layout.is_checkpoint(self.target)
        return is_model or any(map(Path.exists, marks))


@dataclass(frozen=True)
class Sweep:
    """Several evaluations at once: every combination of a checkpoint and these sampler values."""

    checkpoints: bool = False
    values: Mapping[str, Sequence[float]] = field(default_factory=dict)


def _note_unscored(
    subject: Subject, data: Prepared | None, scores: Mapping[str, Score], world: World
) -> None:
    if data and "accuracy" in scores:
        scored = subject.labels[: scores["accuracy"]["images"]]
        if unscored := [name for label, name in enumerate(data.classes) if label not in scored]:
            world.say(f"Not scored: {len(unscored)} of the classes, such as {unscored[0]!r}.")


def evaluations(
    models: Iterable[ModelFile], data: Prepared, request: Request, sweep: Sweep, world: World
) -> Iterator[Evaluation]:
    """The real images are measured once. A run's folder keeps each result, for the report."""
    count, shared = request.count or DEFAULT_COUNT, None
    changes = [dict(zip(sweep.values, c, strict=True)) for c in product(*sweep.values.values())]
    for model in models:
        with world.together():
            pipeline = Pipeline(model, world.device, request.options.precision)
            samplers = [pipeline.sampling({**request.sampling, **change}) for change in changes]
        for sampling in dict.fromkeys(samplers):
            with world.together():
                subject = Generated(pipeline, data, count, sampling, request.seed)
            if (is_first := shared is None) and not len(data.test):
                world.say(f"{data.folder} has no test image, so the prompts are training captions.")
            shared = shared or Evaluator(subject, data, request.options, world)
            evaluation = Evaluation(
                weights=model.fingerprint,
                step=model.metadata.step,
                data=data.fingerprint,
                count=count,
                sampling=sampling,
                seed=request.seed,
                precision=request.options.precision,
                scores=shared.score(subject),
            )
            if is_first:
                _note_unscored(subject, data, evaluation.scores, world)
            if world.leads and request.target.is_dir():
                kept.store(model_file.home(request.target), evaluation)
            yield evaluation


def score_model(
    model: ModelFile, data: Prepared, request: Request, world: World
) -> dict[str, Score]:
    [evaluation] = evaluations([model], data, request, Sweep(), world)
    return evaluation.scores


def _open(request: Request, world: World) -> tuple[ModelFile | None, Prepared | None]:
    target = request.target
    with world.together():
        if not target.exists() and not layout.is_checkpoint(target):
            raise UserError(f"{target} does not exist. Name a run, or a folder of images.")
        data = Prepared(request.data) if request.data else None
        if model := model_file.read(target) if request.is_run else None:
            data = data or training_set.require(target, model.metadata)
    return model, data


def _score_folder(request: Request, data: Prepared | None, world: World) -> dict[str, Score]:
    subject = Folder(request.target, data, request.count, world)
    scores = evaluator.evaluate(subject, data, request.options, world)
    _note_unscored(subject, data, scores, world)
    return scores


def score(request: Request, world: World) -> dict[str, Score]:
    model, data = _open(request, world)
    if model and data:
        return score_model(model, data, request, world)
    return _score_folder(request, data, world)


def _checkpoints(run: Path, world: World) -> Iterator[ModelFile]:
    """Oldest first. One that is damaged, or that training has since pruned, is passed over."""
    found = False
    for folder in world.first(lambda: layout.checkpoint_folders(run)):
        try:
            with world.together():
                model = model_file.read(folder)
        except UserError as error:
            world.say(f"Skipped {folder.name}: {error}")
        else:
            found = True
            yield model
    with world.together():
        if not found:
            raise UserError(f"{run} has no checkpoint to score. Name a run's folder.")


def score_many(request: Request, sweep: Sweep, world: World) -> list[Evaluation]:
    """Of a run. All have the same prompts and noise, so their differences are the models' own."""
    model, data = _open(request, world)
    with world.together():
        if not (model and data):
            raise UserError(f"{request.target} is not a run, so it has no checkpoints or sampler.")
    models = _checkpoints(request.target, world) if sweep.checkpoints else [model]
    return list(evaluations(models, data, request, sweep, world))


def _document(
    request: Request, scores: Mapping[str, Score], data: str | None, of: Evaluation | None = None
) -> dict[str, Any]:
    """The scores, and what it takes to get them again. `data` is the set's fingerprint."""
    document = {
        "subject": str(request.target),
        "version": formats.release(),
        "set": next((score["set"] for score in scores.values()), None),
        "set_fingerprint": data,
        "step": of and of.step,
        "weights": of and of.weights,
        "seed": of and of.seed,
        "guidance": of and of.sampling.guidance,
        "sampler": of and of.sampling.model_dump(mode="json", exclude={"size"}),
        **scores,
    }
    return document | ({"quality_bar": judged} if (judged := verdict.judge(scores)) else {})


def run(
    request: Request, out: Path | None, world: World, sweep: Sweep | None = None
) -> tuple[dict[str, Score], list[Evaluation]]:
    """Print the scores. With `out`, write them too: those of a `sweep` as a list.

    Returns the first scores, and all of a run's evaluations.
    """
    document: object
    if sweep or request.is_run:
        found = score_many(request, sweep or Sweep(), world)
        documents = [_document(request, each.scores, each.data, each) for each in found]
        document = documents if sweep else documents[0]
        shown, scores = list(sweep.values) if sweep else [], found[0].scores
        world.say(verdict.sweep_table(found, shown) if sweep else verdict.table(scores))
    else:
        _, data = _open(request, world)
        scores, found = _score_folder(request, data, world), []
        document = _document(request, scores, data.fingerprint if data else None)
        world.say(verdict.table(scores))
    if out:
        world.first(lambda: files.write_json(out, document))
    return scores, found
