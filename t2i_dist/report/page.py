"""One self-contained HTML page, and its table as files beside it."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count as counting
from pathlib import Path

import jinja2
import numpy as np

from t2i_dist.config import Metric
from t2i_dist.errors import UserError
from t2i_dist.evaluation import verdict
from t2i_dist.report import settings
from t2i_dist.report.charts import Points, chart
from t2i_dist.report.findings import Findings, examine
from t2i_dist.report.table import Table
from t2i_dist.runs import model_file
from t2i_dist.runtime import files, hardware, pictures
from t2i_dist.runtime.world import World

CHARTED = ("classifier_distance", "accuracy", "match", "fid")
TABLES = {".csv": Table.csv, ".tex": Table.latex}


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


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _place(out: Path, suffix: str, content: bytes) -> Path:
    """Beside the page. A file there is replaced only if the last page lists its checksum."""
    earlier = out.read_bytes() if out.is_file() else b""
    for number in counting():
        path = out.with_suffix(f".{number}{suffix}" if number else suffix)
        if not path.exists(follow_symlinks=False):
            break
        there = path.read_bytes() if path.is_file() else None
        if there == content or (there and _checksum(there).encode() in earlier):
            break
    return path


def write(
    runs: Sequence[Path], out: Path, data: Path | None, count: int | None, metrics: Sequence[Metric]
) -> list[Path]:
    """Returns the tables' files."""
    if out.suffix.lower() in TABLES:
        raise UserError(f"--out names the page, such as {out.stem}.html. The tables go beside it.")
    for run in runs:
        model_file.locate(run)  # before any slow scoring
    world = World(hardware.default_device())
    found = [examine(run, data, count, metrics, world) for run in runs]
    table = Table(found)
    tables = {suffix: render(table) for suffix, render in TABLES.items()}
    places = {_place(out, suffix, content): content for suffix, content in tables.items()}
    axes: dict[str, tuple[Callable[[Findings, str], Points], str]] = {
        "training time": (Findings.against_time, "seconds of training"),
        "sampling steps": (partial(Findings.against, setting="steps"), "sampling steps"),
        "guidance": (partial(Findings.against, setting="guidance"), "guidance"),
    }
    cores = f"{hardware.cores()} CPU core{'s' * (hardware.cores() > 1)}"
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    page = (
        jinja2.Environment(autoescape=True)
        .from_string(source)
        .render(
            runs=found,
            table=table,
            checksums=map(_checksum, tables.values()),
            differences=settings.differences([run.settings for run in found]),
            shown=settings.shown,
            networks=sorted({s["network"] for run in found for s in run.scores.values()}),
            quality_charts={title: _quality_charts(found, *axis) for title, axis in axes.items()},
            loss_chart=_loss_chart,
            png=lambda image: _inline("png", pictures.png(image)),
            strip=lambda images: pictures.to_pil(np.concatenate(images, 1)),
            verdict=verdict,
            device="one GPU" if world.device.type == "cuda" else cores,
        )
    )
    files.write(out, page.encode(errors="replace"))
    for path, content in places.items():
        files.write(path, content)
    return list(places)
