"""All that the report shows of one run: read from its folder, or measured now."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

from t2i_dist.config import Metric
from t2i_dist.data.prepared import Prepared
from t2i_dist.data.showcase import showcase
from t2i_dist.evaluation import evaluator, job, kept
from t2i_dist.evaluation.evaluator import Score
from t2i_dist.evaluation.kept import Evaluation
from t2i_dist.inference.pipeline import Pipeline
from t2i_dist.report.settings import Settings, settings_of
from t2i_dist.runs import layout, model_file, training_set
from t2i_dist.runs.model_file import Metadata
from t2i_dist.runtime import pictures
from t2i_dist.runtime.world import World
from t2i_dist.training import monitor

COLUMNS = 10
Curve = dict[int, float]


@dataclass(frozen=True)
class Findings:
    name: str
    metadata: Metadata
    weights: int
    settings: Settings
    curves: dict[str, Curve]  # empty for a model file on its own
    data: Prepared | None = None
    evaluations: Sequence[Evaluation] = ()  # on that set and count, oldest first
    samples: Sequence[pictures.Row] = ()
    preview: Image.Image | None = None  # from training, if the model makes no samples
    images_per_second: float | None = None

    @property
    def set_name(self) -> str:
        return self.data.folder.resolve().name if self.data else "-"

    def _along(self, setting: str) -> dict[float, dict[str, Score]]:
        """The model's scores by one of the sampler's settings, with the others at their default."""
        defaults = self.metadata.spec.sample
        found: dict[float, dict[str, Score]] = {}
        for each in self.evaluations:
            rest = each.sampling.model_copy(update={setting: getattr(defaults, setting)})
            if (each.step, rest) == (self.metadata.step, defaults):
                found.setdefault(getattr(each.sampling, setting), {}).update(each.scores)
        return found

    @cached_property
    def scores(self) -> dict[str, Score]:
        return self._along("steps").get(self.metadata.spec.sample.steps, {})

    def against(self, score: str, setting: str) -> list[tuple[float, float]]:
        found = sorted(self._along(setting).items())
        points = [(value, scores[score]["mean"]) for value, scores in found if score in scores]
        return points if len(points) > 1 else []

    @property
    def seconds(self) -> Curve:
        return self.curves.get(monitor.SECONDS, {})

    @property
    def training_seconds(self) -> float | None:
        return self.seconds.get(self.metadata.step)

    def against_time(self, score: str) -> list[tuple[float, float]]:
        """The scores logged during training, those of its checkpoints, and the final one."""
        points = dict(self.curves.get(f"scores/{score}", {}))
        for each in self.evaluations:
            if each.sampling == self.metadata.spec.sample and score in each.scores:
                points[each.step] = each.scores[score]["mean"]
        return [
            (self.seconds[step], points[step]) for step in sorted(points) if step in self.seconds
        ]


def read_curves(run: Path) -> dict[str, Curve]:
    if not (run / layout.TENSORBOARD).is_dir():
        return {}
    events = EventAccumulator(str(run / layout.TENSORBOARD), {SCALARS: 0}).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()[SCALARS]}


def _sample(pipeline: Pipeline, data: Prepared) -> tuple[list[pictures.Row], float]:
    """Rows of samples, and the images a second at which `generate` makes them."""
    numbers = showcase(data)[0]
    prompts = data.strings(numbers)
    known = dict(zip(prompts, data.features(numbers), strict=True))
    pipeline.prompts.known = {**known, **pipeline.prompts.known}  # so no text encoder is loaded
    listed = [prompt for prompt in prompts for _ in range(COLUMNS)]
    pipeline.generate(prompts[0])  # the first call pays for start-up
    began, rounds = time.perf_counter(), 0
    while not rounds or time.perf_counter() - began < 1:
        images, rounds = pipeline.generate(listed), rounds + 1
    speed = rounds * len(listed) / (time.perf_counter() - began)
    rows = np.split(np.stack([np.atleast_3d(np.asarray(image)) for image in images]), len(prompts))
    return list(zip(prompts, rows, strict=True)), speed


def examine(
    run: Path, data_dir: Path | None, count: int | None, metrics: Sequence[Metric], world: World
) -> Findings:
    model = model_file.read(run)
    pipeline = Pipeline(model, world.device)
    weights = sum(tensor.numel() for tensor in model.weights.values())
    step, folder = model.metadata.step, model_file.home(run) if run.is_dir() else run
    curves = read_curves(folder)
    if layout.is_checkpoint(run):
        curves = {tag: {n: y for n, y in c.items() if n <= step} for tag, c in curves.items()}
    found = Findings(str(run), model.metadata, weights, settings_of(folder, model.metadata), curves)
    if not pipeline.method.generates:
        picture = layout.preview(folder, step)
        return replace(found, preview=Image.open(picture) if picture.is_file() else None)
    data = Prepared(data_dir) if data_dir else training_set.require(run, model.metadata)
    count = count or job.DEFAULT_COUNT
    pipeline.metadata.spec.shape.text.require(data.shape.text, str(run), str(data.folder))
    known = [
        each
        for each in kept.recall(folder)
        if (each.data, each.count) == (data.fingerprint, count)
        and (each.step < step or each.weights == model.fingerprint)
    ]
    scores = replace(found, evaluations=known).scores
    if wanted := [m for m in metrics or evaluator.quick_metrics(data) if m not in scores]:
        request = job.Request(run, count=count, options=evaluator.Options(wanted))
        known += job.evaluations([model], data, request, job.Sweep(), world)
    samples, speed = _sample(pipeline, data)
    return replace(found, data=data, evaluations=known, samples=samples, images_per_second=speed)
