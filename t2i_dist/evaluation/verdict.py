"""The quality bar, and scores as a table."""

from collections.abc import Mapping

from t2i_dist.evaluation.evaluator import Score

TITLES = {
    "accuracy": "Prompt accuracy",
    "classifier_distance": "Classifier Fréchet distance",
    "classifier_precision": "Classifier precision",
    "classifier_recall": "Classifier recall",
    "novelty": "Novelty",
    "is": "Inception Score",
    "fid": "FID",
    "kid": "KID",
    "precision": "Precision",
    "recall": "Recall",
    "clip": "CLIP score",
}
BAR = ("accuracy", "classifier_distance", "classifier_recall", "novelty")


def missed(scores: Mapping[str, Score]) -> list[str] | None:
    """Which parts of the quality bar are not met; None if some were not measured.

    All four count at once: a collapsed model is accurate, and copies are all but novel.
    """
    if not all(name in scores for name in BAR):
        return None
    accuracy, distance, recall, novelty = (scores[name]["mean"] for name in BAR)
    real = [scores[name]["real"] or 0 for name in BAR]
    met = (
        accuracy >= min(0.99, real[0] - 0.005),  # less only where real images are harder to tell
        distance <= 2 * real[1],
        recall >= 0.9 * real[2],
        novelty >= 0.85 * real[3],
    )
    return [name for name, good in zip(BAR, met, strict=True) if not good]


def number(name: str, value: float | None, std: float | None = None) -> str:
    if value is None:
        return "-"
    if name == "accuracy":
        return f"{value:.2%}"
    places = 4 if name == "kid" else 3 if value < 10 else 2
    return f"{value:.{places}f}" + ("" if std is None else f" ± {std:.{places}f}")


def sentence(scores: Mapping[str, Score]) -> str:
    if (failures := missed(scores)) is None:
        return "not measured"
    return f"missed ({', '.join(TITLES[name] for name in failures)})" if failures else "passed"


def table(scores: Mapping[str, Score]) -> str:
    rows = [("", "Score", "Real", "Images", "Network")]
    for name, score in scores.items():
        own, real = number(name, score["mean"], score.get("std")), number(name, score["real"])
        rows.append((TITLES[name], own, real, f"{score['images']:,}", score["network"]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if missed(scores) is not None:
        lines.append(f"Quality bar: {sentence(scores)}.")
    return "\n".join(lines)
