"""Line charts, as SVG."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from t2i_dist.report.escaping import one_line

MOST_POINTS = 200
# Labels stay text, which the browser draws in any script.
STYLE: Any = {"text.parse_math": False, "font.size": 9, "svg.hashsalt": "0", "svg.fonttype": "none"}
Points = Sequence[tuple[float, float]]


def _smoothed(points: Points) -> np.ndarray:
    """Means over equal stretches, without the steps that were skipped."""
    finite = np.array([point for point in points if np.isfinite(point[1])]).reshape(-1, 2)
    if len(finite) <= MOST_POINTS:
        return finite
    return np.array([stretch.mean(0) for stretch in np.array_split(finite, MOST_POINTS)])


def chart(
    lines: Mapping[str, Points], x_title: str, y_title: str, real: float | None = None
) -> bytes:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(5.6, 3.4), layout="constrained")
        axes = figure.subplots()
        drawn = {}
        for name, points in lines.items():
            x, y = _smoothed(points).T
            [drawn[one_line(name)]] = axes.plot(
                x, y, marker="o" if len(x) < 30 else None, markersize=4
            )
        if real is not None:
            drawn["real images"] = axes.axhline(real, color="black", linestyle="--", linewidth=1)
        low, high = axes.dataLim.intervaly
        if low > 0 and high > 20 * low:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        axes.set(xlabel=x_title, ylabel=y_title)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(
            list(drawn.values()), list(drawn), loc="outside upper left", ncols=2, frameon=False
        )
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
