"""Scores for a set of images, each beside what as many real images get."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from t2i_dist.config import METRICS, Metric
from t2i_dist.data.prepared import Prepared
from t2i_dist.errors import SharedError, UserError
from t2i_dist.evaluation import classifier, metrics, neighbours, networks, passes
from t2i_dist.evaluation.passes import Rows
from t2i_dist.evaluation.subjects import Generated, Real, Reconstructed, Subject
from t2i_dist.methods.latent import Latent
from t2i_dist.runtime import hardware, weights
from t2i_dist.runtime.world import World

COMPARING: tuple[Metric, ...] = ("fid", "kid", "precision", "recall")  # on Inception's features
AGAINST_TEST: tuple[Metric, ...] = ("accuracy", *COMPARING)
CLASSIFIER_SCORES = ("classifier_distance", "classifier_precision", "classifier_recall")
ALSO_GIVES = {"accuracy": CLASSIFIER_SCORES, "novelty": ("copies",)}
CLASSIFIER_DRAWS = 5  # of training images; Inception is slow, and gets one


class Options(NamedTuple):
    metrics: Sequence[Metric] = ()  # by default, all that apply
    inception: str = networks.TIMM
    precision: str = "auto"


class Score(TypedDict):
    mean: float
    std: NotRequired[float]
    chance: NotRequired[float]  # what ignoring the prompt would get
    test: NotRequired[float]  # the classifier's accuracy on the test images
    real: float | None  # the same score for real images
    autoencoder: NotRequired[float]  # for those images, through a latent model's autoencoder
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
        lacks["clip"] = lacks["match"] = "a caption for each image"
    if data is None:
        lacks |= dict.fromkeys(("match", "novelty", *AGAINST_TEST), "--data, a prepared set")
    elif len(data.test) < 2:
        reason = f"two test images or more, and {data.folder} has {len(data.test)}"
        lacks |= dict.fromkeys(("match", *AGAINST_TEST), reason)
    elif not data.manifest["labelled"]:
        lacks["accuracy"] = "a set in which every image has a label"
    for metric in asked:
        if metric in lacks:
            raise UserError(f"The metric {metric} needs {lacks[metric]}.")
    if not (data and data.manifest["captioned"]):
        lacks["clip"] = lacks["match"] = "captions that are more than labels"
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
    if data.manifest["labelled"]:
        return ["accuracy", "novelty"]
    return ["match", "novelty", "fid", "kid", "recall"]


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
        """[N, 2] distances. Test images that are training images too are left out."""
        distances = self.rows["novelty"].whole
        if not isinstance(self.subject, Real):
            return distances
        known = np.isin(self.subject.rows[: len(distances)], self.subject.split.data.overlaps)
        return distances[torch.from_numpy(~known) & (distances[:, 0] > 0)]  # format 1 lists none

    def matches(self) -> Tensor:
        """[N, 2], as `Matcher` gives them, of the images whose caption some test image has."""
        rows = self.rows["match"].whole.double()
        return rows[rows[:, 1] > 0]

    def score(self, name: str, count: int, test: "_Measured") -> tuple[float, ...]:
        """Of the first `count` images: the mean, and the deviation where there is one."""
        if name == "is":
            return metrics.inception_score(_shuffled(self.rows["inception output"].whole[:count]))
        if name == "accuracy":
            guesses = self.rows["classifier output"].whole[:count, 0].numpy()
            return (float((guesses == self.subject.labels[:count]).mean()),)
        if name == "novelty":
            return (float(self.novelty()[:count, 0].quantile(0.5)),)
        if name == "copies":
            return (float(neighbours.are_copies(self.novelty()[:count]).double().mean()),)
        if name == "match":
            return (float(self.matches()[:, 0].mean()),)
        if name == "clip":
            return (float(self.rows[name].whole[:count].double().mean()),)
        kind = "classifier" if name.startswith("classifier_") else "inception"
        metric = name.removeprefix("classifier_").replace("distance", "fid")
        return _compare(metric, self.rows[kind].first(count), test.rows[kind])


def _probe_of(metric: Metric) -> str:
    if metric in ("is", *COMPARING):
        return "inception"
    return "classifier" if metric == "accuracy" else metric


def _probes(
    chosen: Sequence[Metric], data: Prepared | None, options: Options, world: World
) -> dict[str, passes.Probe]:
    bf16 = all(world.gather(hardware.uses_bf16(options.precision, world.device)))
    kinds, probes = set(map(_probe_of, chosen)), {}
    if "inception" in kinds:
        probes["inception"] = passes.inception_probe(options.inception, world, bf16)
    if "clip" in kinds:
        probes["clip"] = passes.clip_probe(world, bf16)
    if data and "classifier" in kinds:
        probes["classifier"] = passes.classifier_probe(data, world)
    if data and "match" in kinds:
        probes["match"] = passes.match_probe(data, world)
    return probes


def _baselines(metric: Metric, test: Real | None, training: Sequence[Real]) -> Sequence[Real]:
    """The real images that are scored in the subject's place."""
    if metric == "accuracy":
        return training
    if metric == "match":
        return []  # a test image is its own nearest
    if metric == "novelty":
        return [test] if test else []
    if metric not in COMPARING and test and test.count >= training[0].count:
        return [test]
    return [real for real in training[:1] if real.count > 1]


class Evaluator:
    """Holds the networks and all that is known of the real images, for one subject or several.

    Each must have the count and the prompts of the one that it is `like`. Building it and `score`
    are collectives: all ranks get the scores.
    """

    def __init__(
        self, like: Subject, data: Prepared | None, options: Options, world: World
    ) -> None:
        with world.together():
            if like.count < 2:
                raise UserError("Scores need two images or more.")
            labelled = bool((like.labels >= 0).all())
            chosen = chosen_metrics(
                options.metrics, data, labelled=labelled, captioned=like.captioned
            )
            inception = networks.inception_name(options.inception)
        self.data, self.options, self.world, self.chosen = data, options, world, chosen
        self.probes = _probes(chosen, data, options, world)
        judge = classifier.design(data.shape.channels).name if data else ""
        self.networks = {"inception": inception, "classifier": f"classifier {judge}"}
        self.networks |= {"clip": networks.CLIP_NAME, "novelty": "pixels", "match": "pixels"}

        self.test = test = Real(data.test, like.count) if data and len(data.test) > 1 else None
        draws = range(1, 1 + (CLASSIFIER_DRAWS if "accuracy" in chosen else 1))
        self.training = [Real(data.train, like.count, draw) for draw in draws] if data else []
        self.baselines = baselines = {m: _baselines(m, test, self.training) for m in chosen}
        self.measured = {}
        for real in filter(None, [test, *self.training]):
            compared = AGAINST_TEST if real is test else ()
            wanted = [m for m in chosen if real in baselines[m] or m in compared]
            self.measured[real] = self._measure(real, real.count, wanted)
        self.counts = {m: min([like.count, *(r.count for r in baselines[m])]) for m in chosen}
        if "novelty" in chosen:
            if test and (unseen := len(self.measured[test].novelty())) > 1:
                self.counts["novelty"] = unseen
            else:
                baselines["novelty"] = []
                self.counts["novelty"] = min(like.count, passes.NOVELTY_QUERIES)
        self.reals: dict[str, float | None] = {}
        self.limits: dict[str, dict[str, float]] = {}  # by autoencoder

    def _measure(self, images: Subject, count: int, wanted: Sequence[Metric]) -> _Measured:
        kinds = {_probe_of(metric) for metric in wanted}
        needed = {kind: probe for kind, probe in self.probes.items() if kind in kinds}
        novel_to = self.data if "novelty" in kinds else None
        return _Measured(images, passes.measure(images, count, needed, self.world, novel_to))

    def _real(self, metric: Metric, name: str, reference: _Measured) -> float | None:
        if name not in self.reals:
            count, baseline = self.counts[metric], self.baselines[metric]
            each = [self.measured[real].score(name, count, reference)[0] for real in baseline]
            self.reals[name] = fmean(each) if each else None
        return self.reals[name]

    def _limits(self, subject: Subject, reference: _Measured) -> dict[str, float]:
        """What real images score once they have been through a latent model's autoencoder."""
        limited = [m for m in self.chosen if m in COMPARING and self.baselines[m]]
        if not limited or not isinstance(subject, Generated):
            return {}
        method = subject.pipeline.method
        if not isinstance(method, Latent) or not method.has_encoder:
            return {}
        decoded = Reconstructed(self.training[0], subject.pipeline, method)
        if (key := repr(decoded.key)) not in self.limits:
            limit = self._measure(decoded, decoded.count, limited)
            self.limits[key] = {m: limit.score(m, self.counts[m], reference)[0] for m in limited}
        return self.limits[key]

    def score(self, subject: Subject) -> dict[str, Score]:
        data, test, counts = self.data, self.test, dict(self.counts)
        made = self._measure(subject, max(counts.values()), self.chosen)
        if "match" in self.chosen:
            counts["match"] = len(made.matches())
            if not counts["match"] and self.options.metrics:
                raise SharedError("The metric match needs images with the captions of test images.")
        reference = self.measured[test] if test else made
        limits, scores = self._limits(subject, reference), {}
        for metric in filter(counts.get, self.chosen):
            count, baseline = counts[metric], self.baselines[metric]
            for name in (metric, *ALSO_GIVES.get(metric, ())):
                mean, *spread = made.score(name, count, reference)
                compares = name in (*COMPARING, *CLASSIFIER_SCORES)
                scores[name] = Score(
                    mean=mean,
                    real=self._real(metric, name, reference),
                    network=self.networks[_probe_of(metric)],
                    images=count,
                    real_images=count if baseline else 0,
                    real_split=baseline[0].split.name if baseline else None,
                    test_images=test.count if test and compares else 0,
                    set=data.folder.resolve().name if data else None,
                )
                if name in limits:
                    scores[name]["autoencoder"] = limits[name]
                if spread:
                    scores[name]["std"] = spread[0]
        if data and test and "match" in scores:
            scores["match"]["chance"] = float(made.matches()[:, 1].mean())
            scores["match"]["test_images"] = min(len(data.test), neighbours.MATCH_CANDIDATES)
        if test and "accuracy" in scores:
            _, asked = np.unique(subject.labels[: counts["accuracy"]], return_counts=True)
            scores["accuracy"]["chance"] = float(asked.max() / asked.sum())
            [scores["accuracy"]["test"]] = reference.score("accuracy", test.count, reference)
        return scores


def evaluate(
    subject: Subject, data: Prepared | None, options: Options, world: World
) -> dict[str, Score]:
    """A collective: all ranks get the scores."""
    return Evaluator(subject, data, options, world).score(subject)
