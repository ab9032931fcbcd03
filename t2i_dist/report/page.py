"""One self-contained HTML page."""

import base64
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2

from t2i_dist.config import Metric
from t2i_dist.evaluation import verdict
from t2i_dist.report.charts import Points, chart
from t2i_dist.report.findings import Findings, examine
from t2i_dist.runs import model_file
from t2i_dist.runtime import files, hardware, pictures
from t2i_dist.runtime.world import World

CHARTED = ("classifier_distance", "accuracy", "fid")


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
            real = next((run.scores[name]["real"] for run in runs if name in run.scores), None)
            title = verdict.TITLES[name]
            charts[title] = _inline("svg+xml", chart(lines, axis, title, real))
    return charts


def _real_rows(runs: Sequence[Findings]) -> list[dict[str, str]]:
    """What real images get: a row for each set, and each image count or network that differs."""
    rows: list[tuple[str, dict[str, str]]] = []
    for run in runs:
        own = {name: verdict.number(name, score["real"]) for name, score in run.scores.items()}
        for data, row in rows:
            if data == run.metadata.data and all(
                row.get(name, value) == value for name, value in own.items()
            ):
                row |= own
                break
        else:
            rows.append((run.metadata.data, {"set": Path(run.metadata.data_dir).name, **own}))
    return [row for _, row in rows if len(row) > 1]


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
            networks=sorted(
                {(s["network"], s["images"]) for run in found for s in run.scores.values()}
            ),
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
