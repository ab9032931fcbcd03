"""Scores for a set of images, each beside what real images get."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor

from t2i_dist.config import METRICS, Metric
from t2i_dist.data.prepared import Prepared, Split
from t2i_dist.errors import UserError
from t2i_dist.evaluation import classifier, metrics, networks, passes
from t2i_dist.evaluation.passes import Rows
from t2i_dist.evaluation.subjects import Real, Subject
from t2i_dist.runtime import hardware, weights
from t2i_dist.runtime.world import World

COMPARING: tuple[Metric, ...] = ("fid", "kid", "precision", "recall")  # on Inception's features
CLASSIFIER_DRAWS = 5  # of training images; Inception is dear, and gets one


class Options(NamedTuple):
    metrics: Sequence[Metric] = ()  # by default, all that apply
    inception: str = networks.TIMM
    precision: str = "auto"


class Score(TypedDict):
    mean: float
    std: NotRequired[float]
    real: float | None
    network: str
    images: int
    real_images: int  # the test images that it was compared with


def chosen_metrics(
    asked: Sequence[Metric], data: Prepared | None, *, labelled: bool = True, captioned: bool = True
) -> list[Metric]:
    """`labelled` and `captioned` say whether the scored images' prompts are known."""
    lacks: dict[Metric, str] = {}
    if not labelled:
        lacks["accuracy"] = "images whose captions each name one of the set's classes"
    if not captioned:
        lacks["clip"] = "a caption for each image"
    if data is None or len(data.held_out) < 2:
        lacks |= dict.fromkeys(
            ("accuracy", "novelty", *COMPARING),
            "--data, a prepared set with two test images or more",
        )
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
    return ["accuracy", "novelty"] if data.manifest["labelled"] else ["fid", "novelty"]


def _shuffled(rows: Tensor) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def _compare(metric: str, made: Rows, real: Rows) -> tuple[float, ...]:
    if metric == "fid":
        return (metrics.frechet_distance(made.moments, real.moments),)
    if metric == "kid":
        return metrics.kernel_distance(made.whole, real.whole)
    manifold, queries = (real, made) if metric == "precision" else (made, real)
    return (metrics.coverage(manifold.whole, queries.whole, made.world),)


class _Measured:
    """A subject with its probes' rows, which can give any one score."""

    def __init__(self, subject: Subject, rows: dict[str, Rows]) -> None:
        self.subject, self.rows = subject, rows
        for kind, width in [
            ("inception", networks.INCEPTION_FEATURES),
            ("classifier", classifier.FEATURES),
        ]:
            if kind in rows:
                rows[f"{kind} output"] = rows[kind].columns(slice(width, None))
                rows[kind] = rows[kind].columns(slice(width))

    def score(self, name: str, test: "_Measured") -> tuple[float, ...]:
        """The mean, and the deviation where there is one."""
        if name == "is":
            return metrics.inception_score(_shuffled(self.rows["inception output"].whole))
        if name == "accuracy":
            guesses = self.rows["classifier output"].whole[:, 0].numpy()
            return (float((guesses == self.subject.labels).mean()),)
        if name == "novelty":
            return (float(self.rows[name].whole.quantile(0.5)),)
        if name == "clip":
            return (float(self.rows[name].whole.double().mean()),)
        kind = "classifier" if name.startswith("classifier_") else "inception"
        metric = name.removeprefix("classifier_").replace("distance", "fid")
        return _compare(metric, self.rows[kind], test.rows[kind])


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
    novel_to = data if "novelty" in chosen else None
    made = _Measured(subject, passes.measure(subject, probes, world, novel_to))

    def real(split: Split, kinds: Sequence[str], draw: int = 0) -> _Measured:
        images = Real(split, subject.count, draw)
        wanted = {kind: probes[kind] for kind in kinds}
        return _Measured(
            images,
            passes.measure(images, wanted, world, novel_to if split.name == "test" else None),
        )

    test = real(data.held_out, list(probes)) if data else made
    draws: dict[str, list[_Measured]] = {}
    if data and set(COMPARING) & set(chosen):
        draws["inception"] = [real(data.train, ["inception"], 1)]
    if data and "accuracy" in chosen:
        draws["classifier"] = [
            real(data.train, ["classifier"], n + 1) for n in range(CLASSIFIER_DRAWS)
        ]

    scores = {}
    for metric in chosen:
        names, network, baseline = [str(metric)], inception, [test] if data else []
        if metric == "accuracy":
            names += ["classifier_distance", "classifier_precision", "classifier_recall"]
            network, baseline = f"classifier {classifier.NAME}", draws["classifier"]
        elif metric in COMPARING:
            baseline = draws["inception"]
        elif metric != "is":
            network = networks.CLIP_NAME if metric == "clip" else "pixels"
        for name in names:
            mean, *spread = made.score(name, test)
            scores[name] = Score(
                mean=mean,
                real=fmean(other.score(name, test)[0] for other in baseline) if baseline else None,
                network=network,
                images=len(made.rows[name].whole) if name == "novelty" else subject.count,
                real_images=test.subject.count if data else 0,
            )
            if spread:
                scores[name]["std"] = spread[0]
    return scores
