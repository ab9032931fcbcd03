"""All that the report shows of one run: read from its folder, or measured now."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

from t2i_dist.config import Metric
from t2i_dist.data.prepared import Prepared
from t2i_dist.data.showcase import showcase
from t2i_dist.evaluation import evaluator, job, kept
from t2i_dist.evaluation.evaluator import Score
from t2i_dist.inference.pipeline import Pipeline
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
    curves: dict[str, Curve]  # empty for a model file on its own
    data: Prepared | None
    by_steps: dict[int, dict[str, Score]]  # scores, by the number of sampling steps
    grid: Image.Image | None
    images_per_second: float | None

    @property
    def scores(self) -> dict[str, Score]:
        return self.by_steps.get(self.metadata.spec.sample.steps, {})

    def against_steps(self, score: str) -> list[tuple[float, float]]:
        points = [(n, s[score]["mean"]) for n, s in sorted(self.by_steps.items()) if score in s]
        return list(points) if len(points) > 1 else []

    @property
    def seconds(self) -> Curve:
        return self.curves.get(monitor.SECONDS, {})

    @property
    def training_seconds(self) -> float | None:
        return self.seconds.get(self.metadata.step)

    def against_time(self, score: str) -> list[tuple[float, float]]:
        """The scores logged during training, and the final one."""
        points = dict(self.curves.get(f"scores/{score}", {}))
        if score in self.scores:
            points[self.metadata.step] = self.scores[score]["mean"]
        return [
            (self.seconds[step], points[step]) for step in sorted(points) if step in self.seconds
        ]


def read_curves(run: Path) -> dict[str, Curve]:
    if not (run / layout.TENSORBOARD).is_dir():
        return {}
    events = EventAccumulator(str(run / layout.TENSORBOARD), {SCALARS: 0}).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()[SCALARS]}


def _sample(pipeline: Pipeline, data: Prepared) -> tuple[Image.Image, float]:
    """The grid, and the images a second at which `generate` makes it."""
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
    return pictures.grid(list(zip(prompts, rows, strict=True))), speed


def examine(
    run: Path, data_dir: Path | None, count: int | None, metrics: Sequence[Metric], world: World
) -> Findings:
    model = model_file.read(run)
    pipeline = Pipeline(model, world.device)
    weights = sum(tensor.numel() for tensor in model.weights.values())
    common = str(run), model.metadata, weights, read_curves(run)
    if not pipeline.method.generates:
        picture = layout.preview(run, model.metadata.step)
        return Findings(*common, None, {}, Image.open(picture) if picture.is_file() else None, None)
    data = Prepared(data_dir) if data_dir else training_set.require(run, model.metadata)
    count = count or job.DEFAULT_COUNT
    pipeline.metadata.spec.shape.text.require(data.shape.text, str(run), str(data.folder))
    defaults = model.metadata.spec.sample
    by_steps: dict[int, dict[str, Score]] = defaultdict(dict)
    for each in kept.recall(run):
        sampler = each.sampling.model_copy(update={"steps": defaults.steps})
        same = model.fingerprint, data.fingerprint, count, defaults
        if (each.weights, each.data, each.count, sampler) == same:
            by_steps[each.sampling.steps] |= each.scores
    scores = by_steps[defaults.steps]
    if wanted := [m for m in metrics or evaluator.quick_metrics(data) if m not in scores]:
        request = job.Request(run, count=count, options=evaluator.Options(wanted))
        scores |= job.score_model(model, data, request, world)
    return Findings(*common, data, by_steps, *_sample(pipeline, data))
