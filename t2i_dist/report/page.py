"""One self-contained HTML page."""

import base64
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2

from t2i_dist.config import Metric
from t2i_dist.evaluation import verdict
from t2i_dist.evaluation.evaluator import Score
from t2i_dist.report.charts import Points, chart
from t2i_dist.report.findings import Findings, examine
from t2i_dist.runs import model_file
from t2i_dist.runtime import files, hardware, pictures
from t2i_dist.runtime.world import World

CHARTED = ("classifier_distance", "accuracy", "match", "fid")


def _inline(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _loss_chart(run: Findings) -> str | None:
    lines = {
        tag.removeprefix("loss/").replace("held_out/loss", "held out"): list(curve.items())
        for tag, curve in run.curves.items()
        if tag.startswith(("loss/", "held_out/")) and not tag.endswith("label")
    }
    return _inline("svg+xml", chart(lines, "step", "loss")) if lines else None


def _quality_charts(
    runs: Sequence[Findings], against: Callable[[Findings, str], Points], axis: str
) -> dict[str, str]:
    charts = {}
    for name in CHARTED:
        if lines := {run.name: points for run in runs if (points := against(run, name))}:
            reals = {run.scores[name]["real"] for run in runs if name in run.scores}
            real = reals.pop() if len(reals) == 1 else None  # one line cannot stand for two sets
            title = verdict.TITLES[name]
            charts[title] = _inline("svg+xml", chart(lines, axis, title, real))
    return charts


def _set_name(run: Findings) -> str:
    return run.data.folder.resolve().name if run.data else "-"


def _real_rows(runs: Sequence[Findings]) -> list[tuple[str, dict[str, Score]]]:
    """What real images get: a row for each set, and each image count or network that differs."""
    rows: list[tuple[Findings, dict[str, Score]]] = []
    for run in runs:
        for first, row in rows:
            same_set = first.data and run.data and first.data.fingerprint == run.data.fingerprint
            shared = row.keys() & run.scores.keys()
            if same_set and all(row[name]["real"] == run.scores[name]["real"] for name in shared):
                row |= run.scores
                break
        else:
            rows.append((run, dict(run.scores)))
    return [(_set_name(run), row) for run, row in rows if row]


def write(
    runs: Sequence[Path], out: Path, data: Path | None, count: int | None, metrics: Sequence[Metric]
) -> None:
    for run in runs:
        model_file.locate(run)  # before any slow scoring
    world = World(hardware.default_device())
    found = [examine(run, data, count, metrics, world) for run in runs]
    cores = f"{hardware.cores()} CPU core{'s' * (hardware.cores() > 1)}"
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    page = (
        jinja2.Environment(autoescape=True)
        .from_string(source)
        .render(
            runs=found,
            names=[name for name in verdict.TITLES if any(name in run.scores for run in found)],
            real_rows=_real_rows(found),
            networks=sorted({s["network"] for run in found for s in run.scores.values()}),
            set_name=_set_name,
            quality_charts={
                "training time": _quality_charts(
                    found, Findings.against_time, "seconds of training"
                ),
                "sampling steps": _quality_charts(found, Findings.against_steps, "sampling steps"),
            },
            loss_chart=_loss_chart,
            grid=lambda run: _inline("png", pictures.png(run.grid)),
            verdict=verdict,
            device="one GPU" if world.device.type == "cuda" else cores,
        )
    )
    files.write(out, page.encode(errors="replace"))
