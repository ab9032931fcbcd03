"""The quality bar, and scores as a table."""

import math
from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

from t2i_dist.evaluation.evaluator import Score
from t2i_dist.evaluation.kept import Evaluation

TITLES = {
    "accuracy": "Prompt accuracy",
    "classifier_distance": "Classifier Fréchet distance",
    "classifier_precision": "Classifier precision",
    "classifier_recall": "Classifier recall",
    "match": "Caption match",
    "novelty": "Novelty",
    "copies": "Copies",
    "is": "Inception Score",
    "fid": "FID",
    "kid": "KID",
    "precision": "Precision",
    "recall": "Recall",
    "clip": "CLIP score",
}
BAR = ("accuracy", "classifier_distance", "classifier_recall", "novelty")
INCEPTION_BAR = ("kid", "recall", "copies")  # and then match, or else accuracy
RELIABLE = 0.95  # the test accuracy from which the classifier alone can judge, as it can digits
FEWEST_IMAGES = 100  # with fewer on any side, chance decides


class Verdict(TypedDict):
    passed: bool | None  # None if the images are too few to say
    missed: list[str]
    reason: NotRequired[str]  # why there is no verdict


def _classifier_bar(scores: Mapping[str, Score]) -> list[bool]:
    accuracy, distance, recall, novelty = (scores[name]["mean"] for name in BAR)
    real = [scores[name]["real"] or 0 for name in BAR]
    return [
        accuracy >= min(0.99, real[0] - 0.005),  # less only where real images are harder to tell
        distance <= 2 * real[1],
        recall >= 0.9 * real[2],
        novelty >= 0.85 * real[3],
    ]


def _follows_prompts(score: Score) -> bool:
    chance = score["chance"]
    if "test" in score:
        return score["mean"] >= min(score["test"], chance + 2 / 3 * (score["test"] - chance))
    return score["mean"] >= chance + 3 * math.sqrt(chance * (1 - chance) / score["images"])


def _inception_bar(scores: Mapping[str, Score], prompts: str) -> list[bool]:
    kid, recall, copies = (scores[name]["mean"] for name in INCEPTION_BAR)
    real = [scores[name]["real"] or 0 for name in INCEPTION_BAR]
    return [
        kid <= real[0] + 0.02,
        recall >= 0.45 * real[1],
        copies <= real[2] + 0.2,
        _follows_prompts(scores[prompts]),
    ]


def judge(scores: Mapping[str, Score]) -> Verdict | None:
    """The quality bar; None if some of its scores were not measured.

    All four parts must hold at once: a collapsed model is accurate, and copies look real.
    """
    prompts = "match" if "match" in scores else "accuracy"
    names: tuple[str, ...] = (*INCEPTION_BAR, prompts)
    classified = scores.keys() >= set(BAR)
    if classified and scores["accuracy"].get("test", 1) >= RELIABLE:
        names, met = BAR, _classifier_bar(scores)
    elif scores.keys() >= set(names):
        met = _inception_bar(scores, prompts)
    elif classified:
        reason = "the classifier alone cannot judge this set; add the metrics kid and recall"
        return Verdict(passed=None, missed=[], reason=reason)
    else:
        return None
    sides = [scores[name]["images" if name == "match" else "real_images"] for name in names]
    fewest = min(*sides, *filter(None, (scores[name]["test_images"] for name in names)))
    if fewest < FEWEST_IMAGES:
        reason = f"it needs {FEWEST_IMAGES} generated, training and test images, and had {fewest}"
        return Verdict(passed=None, missed=[], reason=reason)
    missed = [name for name, good in zip(names, met, strict=True) if not good]
    return Verdict(passed=not missed, missed=missed)


def number(name: str, value: float | None, std: float | None = None) -> str:
    if value is None:
        return "-"
    if name in ("accuracy", "match", "copies"):
        return f"{value:.2%}" + (f" ± {std:.2%}" if std else "")
    places = 4 if name == "kid" else 3 if value < 10 else 2
    return f"{value:.{places}f}" + (f" ± {std:.{places}f}" if std else "")


def sentence(scores: Mapping[str, Score]) -> str:
    if not (verdict := judge(scores)):
        return "not measured"
    if verdict["passed"] is None:
        return f"no verdict ({verdict['reason']})"
    failures = ", ".join(TITLES[name] for name in verdict["missed"])
    return f"missed ({failures})" if failures else "passed"


def counts(score: Score) -> tuple[str, str, str]:
    """The images that were scored, the real ones beside them, and those both were compared with."""
    return (
        f"{score['images']:,}",
        f"{score['real_images']:,} {score['real_split']}" if score["real_images"] else "-",
        f"{score['test_images']:,} test" if score["test_images"] else "-",
    )


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def sweep_table(evaluations: Sequence[Evaluation], settings: Sequence[str]) -> str:
    """A row for each, by its training step and those of its sampler's `settings`."""
    first = evaluations[0].scores
    judged = bool(judge(first))
    rows = [["Step", *(f"--{name.replace('_', '-')}" for name in settings)]]
    rows[0] += [*(TITLES[name] for name in first), *["Quality bar"] * judged]
    for each in evaluations:
        row = [f"{each.step:,}", *(f"{getattr(each.sampling, name):g}" for name in settings)]
        row += [number(name, each.scores[name]["mean"]) for name in first]
        rows.append(row + [sentence(each.scores)] * judged)
    for title, cells in [
        ("Real", [number(name, score["real"]) for name, score in first.items()]),
        ("Images", [counts(score)[0] for score in first.values()]),
    ]:
        rows.append([title, *[""] * len(settings), *cells, *[""] * judged])
    used = "; ".join(sorted({score["network"] for score in first.values()}))
    return "\n".join([*_aligned(rows), f"Scored with: {used}."])


def table(scores: Mapping[str, Score]) -> str:
    rows = [("", "Score", "Real", "Images", "Real images", "Against", "Network")]
    for name, score in scores.items():
        own, real = number(name, score["mean"], score.get("std")), number(name, score["real"])
        rows.append((TITLES[name], own, real, *counts(score), score["network"]))
    lines = _aligned(rows)
    lines += [
        f"Real images are from the set {name}."
        for name in {s["set"] for s in scores.values()}
        if name
    ]
    limits = [
        f"{TITLES[name]} {number(name, score['autoencoder'])}"
        for name, score in scores.items()
        if "autoencoder" in score
    ]
    if limits:
        lines.append(
            f"The autoencoder's limit, from its copies of real images: {', '.join(limits)}."
        )
    if match := scores.get("match"):
        lines.append(f"Ignoring the captions would match {match['chance']:.2%}.")
    if judge(scores):
        lines.append(f"Quality bar: {sentence(scores)}.")
    return "\n".join(lines)
