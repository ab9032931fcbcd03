"""Scores for a set of images, each beside what as many real images get."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from t2i_dist.config import METRICS, Metric
from t2i_dist.data.prepared import Prepared
from t2i_dist.errors import UserError
from t2i_dist.evaluation import classifier, metrics, networks, passes
from t2i_dist.evaluation.passes import Rows
from t2i_dist.evaluation.subjects import Real, Subject
from t2i_dist.runtime import hardware, weights
from t2i_dist.runtime.world import World

COMPARING: tuple[Metric, ...] = ("fid", "kid", "precision", "recall")  # on Inception's features
AGAINST_TEST: tuple[Metric, ...] = ("accuracy", *COMPARING)
CLASSIFIER_SCORES = ("classifier_distance", "classifier_precision", "classifier_recall")
CLASSIFIER_DRAWS = 5  # of training images; Inception is slow, and gets one


class Options(NamedTuple):
    metrics: Sequence[Metric] = ()  # by default, all that apply
    inception: str = networks.TIMM
    precision: str = "auto"


class Score(TypedDict):
    mean: float
    std: NotRequired[float]
    real: float | None  # the same score for real images
    network: str
    images: int
    real_images: int  # as many as `images`, or 0
    real_split: str | None  # that they are from
    test_images: int  # that both sides were measured against, if the score is a comparison
    set: str | None  # the name of the prepared set's folder


def chosen_metrics(
    asked: Sequence[Metric], data: Prepared | None, *, labelled: bool = True, captioned: bool = True
) -> list[Metric]:
    """`labelled` and `captioned` say whether the scored images' prompts are known."""
    lacks: dict[Metric, str] = {}
    if not labelled:
        lacks["accuracy"] = "images whose captions each name one of the set's classes"
    if not captioned:
        lacks["clip"] = "a caption for each image"
    if data is None:
        lacks |= dict.fromkeys(("accuracy", "novelty", *COMPARING), "--data, a prepared set")
    elif len(data.test) < 2:
        reason = f"two test images or more, and {data.folder} has {len(data.test)}"
        lacks |= dict.fromkeys(("accuracy", *COMPARING), reason)
    elif not data.manifest["labelled"]:
        lacks["accuracy"] = "a set in which every image has a label"
    for metric in asked:
        if metric in lacks:
            raise UserError(f"The metric {metric} needs {lacks[metric]}.")
    if not (data and data.manifest["captioned"]):
        lacks["clip"] = "captions that are more than labels"
    return [metric for metric in METRICS if (metric in asked if asked else metric not in lacks)]


def fetch_weights(chosen: Sequence[Metric]) -> None:
    """So that a missing weight stops a job at its start."""
    if {"is", *COMPARING} & set(chosen):
        weights.INCEPTION.path()
    if "clip" in chosen:
        weights.CLIP.path()


def quick_metrics(data: Prepared) -> list[Metric]:
    """For scoring again and again."""
    if len(data.test) < 2:
        return ["novelty"]
    return ["accuracy", "novelty"] if data.manifest["labelled"] else ["fid", "novelty"]


def _shuffled(rows: Tensor) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def _compare(metric: str, made: Rows, real: Rows) -> tuple[float, ...]:
    if metric == "fid":
        return (metrics.frechet_distance(made.moments, real.moments),)
    if metric == "kid":
        return metrics.kernel_distance(made.whole, real.whole, made.world)
    manifold, queries = (real, made) if metric == "precision" else (made, real)
    return (metrics.coverage(manifold.whole, queries.whole, made.world),)


class _Measured:
    """A subject with its probes' rows, from which any one score can be had."""

    def __init__(self, subject: Subject, rows: dict[str, Rows]) -> None:
        self.subject, self.rows = subject, rows
        for kind, width in [
            ("inception", networks.INCEPTION_FEATURES),
            ("classifier", classifier.FEATURES),
        ]:
            if kind in rows:
                rows[f"{kind} output"] = rows[kind].columns(slice(width, None))
                rows[kind] = rows[kind].columns(slice(width))

    def novelty(self) -> Tensor:
        """Of real test images, without those that are training images too."""
        distances = self.rows["novelty"].whole[:, 0]
        if not isinstance(self.subject, Real):
            return distances
        known = np.isin(self.subject.rows[: len(distances)], self.subject.split.data.overlaps)
        return distances[torch.from_numpy(~known) & (distances > 0)]  # format 1 lists none

    def score(self, name: str, count: int, test: "_Measured") -> tuple[float, ...]:
        """Of the first `count` images: the mean, and the deviation where there is one."""
        if name == "is":
            return metrics.inception_score(_shuffled(self.rows["inception output"].whole[:count]))
        if name == "accuracy":
            guesses = self.rows["classifier output"].whole[:count, 0].numpy()
            return (float((guesses == self.subject.labels[:count]).mean()),)
        if name == "novelty":
            return (float(self.novelty()[:count].quantile(0.5)),)
        if name == "clip":
            return (float(self.rows[name].whole[:count].double().mean()),)
        kind = "classifier" if name.startswith("classifier_") else "inception"
        metric = name.removeprefix("classifier_").replace("distance", "fid")
        return _compare(metric, self.rows[kind].first(count), test.rows[kind])


def _probe_of(metric: Metric) -> str:
    return {"accuracy": "classifier", "clip": "clip", "novelty": "novelty"}.get(metric, "inception")


def _baselines(metric: Metric, test: Real | None, training: Sequence[Real]) -> Sequence[Real]:
    """The real images that are scored in the subject's place."""
    if metric == "accuracy":
        return training
    if metric == "novelty":
        return [test] if test else []
    if metric not in COMPARING and test and test.count >= training[0].count:
        return [test]
    return [real for real in training[:1] if real.count > 1]


def evaluate(
    subject: Subject, data: Prepared | None, options: Options, world: World
) -> dict[str, Score]:
    """A collective: all ranks get the scores."""
    with world.together():
        if subject.count < 2:
            raise UserError("Scores need two images or more.")
        labelled = bool((subject.labels >= 0).all())
        chosen = chosen_metrics(
            options.metrics, data, labelled=labelled, captioned=subject.captioned
        )
        inception = networks.inception_name(options.inception)
    bf16 = all(world.gather(hardware.uses_bf16(options.precision, world.device)))
    probes = {}
    if {"is", *COMPARING} & set(chosen):
        probes["inception"] = passes.inception_probe(options.inception, world, bf16)
    if "clip" in chosen:
        probes["clip"] = passes.clip_probe(world, bf16)
    if data and "accuracy" in chosen:
        probes["classifier"] = passes.classifier_probe(data, world)

    def measure(images: Subject, count: int, wanted: Sequence[Metric]) -> _Measured:
        kinds = {_probe_of(metric) for metric in wanted}
        needed = {kind: probe for kind, probe in probes.items() if kind in kinds}
        novel_to = data if "novelty" in kinds else None
        return _Measured(images, passes.measure(images, count, needed, world, novel_to))

    test = Real(data.test, subject.count) if data and len(data.test) > 1 else None
    draws = range(1, 1 + (CLASSIFIER_DRAWS if "accuracy" in chosen else 1))
    training = [Real(data.train, subject.count, draw) for draw in draws] if data else []
    baselines = {metric: _baselines(metric, test, training) for metric in chosen}
    measured = {}
    for real in filter(None, [test, *training]):
        wanted = [m for m in chosen if real in baselines[m] or (real is test and m in AGAINST_TEST)]
        measured[real] = measure(real, real.count, wanted)
    counts = {m: min([subject.count, *(real.count for real in baselines[m])]) for m in chosen}
    if "novelty" in chosen:
        if test and (unseen := len(measured[test].novelty())) > 1:
            counts["novelty"] = unseen
        else:
            baselines["novelty"], counts["novelty"] = [], min(subject.count, passes.NOVELTY_QUERIES)
    made = measure(subject, max(counts.values()), chosen)
    reference = measured[test] if test else made

    network_of = {"inception": inception, "classifier": f"classifier {classifier.NAME}"}
    network_of |= {"clip": networks.CLIP_NAME, "novelty": "pixels"}
    scores = {}
    for metric in chosen:
        count, baseline = counts[metric], baselines[metric]
        for name in (metric, *(CLASSIFIER_SCORES if metric == "accuracy" else ())):
            mean, *spread = made.score(name, count, reference)
            reals = [measured[real].score(name, count, reference)[0] for real in baseline]
            scores[name] = Score(
                mean=mean,
                real=fmean(reals) if reals else None,
                network=network_of[_probe_of(metric)],
                images=count,
                real_images=count if reals else 0,
                real_split=baseline[0].split.name if reals else None,
                test_images=test.count if test and name in (*COMPARING, *CLASSIFIER_SCORES) else 0,
                set=data.folder.resolve().name if data else None,
            )
            if spread:
                scores[name]["std"] = spread[0]
    return scores
