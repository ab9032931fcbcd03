"""The table of scores, with runs that differ only in their seed averaged: as CSV and LaTeX."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from t2i_dist.evaluation import verdict
from t2i_dist.evaluation.evaluator import Score
from t2i_dist.report.escaping import for_latex, for_spreadsheet
from t2i_dist.report.findings import Findings
from t2i_dist.report.settings import SEED, differences, shown

LATEX_HEAD = r"""% Written by t2i-dist report. It uses booktabs' rules if that package is loaded.
% Where a row has several seeds: their mean and sample standard deviation.
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}
\providecommand{\bottomrule}{\hline}"""


@dataclass(frozen=True)
class Group:
    """Repeats of one experiment, each with another seed."""

    runs: list[Findings]

    @property
    def name(self) -> str:
        return ", ".join(run.name for run in self.runs)

    @property
    def seeds(self) -> list[object]:
        return [run.settings.values.get(SEED) for run in self.runs]

    def takes(self, run: Findings) -> bool:
        experiment, seed = run.settings.experiment, run.settings.values.get(SEED)
        same = experiment is not None and experiment == self.runs[0].settings.experiment
        return same and seed not in self.seeds

    def scores(self, name: str) -> list[Score]:
        """None at all, unless every run has that score from the same network and count."""
        found = [run.scores[name] for run in self.runs if name in run.scores]
        alike = len({(score["network"], score["images"]) for score in found}) == 1
        return found if alike and len(found) == len(self.runs) else []

    def summary(self, name: str) -> tuple[float | None, float | None]:
        """The mean over the seeds, and the sample standard deviation if there are several."""
        means = [score["mean"] for score in self.scores(name)]
        return fmean(means) if means else None, stdev(means) if len(means) > 1 else None

    def setting(self, key: str) -> object:
        values = [run.settings.values.get(key) for run in self.runs]
        same = all(value == values[0] for value in values)
        return values[0] if same else ", ".join(map(shown, values))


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
    return [(run.set_name, row) for run, row in rows if row]


def _csv_cell(value: object) -> object:
    if value is None or type(value) in (int, float):
        return value
    return for_spreadsheet(shown(value))


def _latex_number(name: str, *values: float | None) -> str:
    return for_latex(verdict.number(name, *values)).replace("±", r"$\pm$")


class Table:
    def __init__(self, runs: Sequence[Findings]) -> None:
        self.names = [name for name in verdict.TITLES if any(name in run.scores for run in runs)]
        self.real_rows = _real_rows(runs)
        self.groups: list[Group] = []
        for run in runs:
            if group := next((each for each in self.groups if each.takes(run)), None):
                group.runs.append(run)
            else:
                self.groups.append(Group([run]))
        self.has_repeats = len(self.groups) < len(runs)
        differing = differences([group.runs[0].settings for group in self.groups])
        self.settings = [key for key in differing if key != SEED]

    def csv(self) -> bytes:
        """A row for each group, with numbers in full. Excel needs a BOM to read UTF-8."""
        keys = ["step", *(key for key in self.settings if key != "step")]
        parts = ("", "_std", "_real", "_images", "_network")
        buffer = io.StringIO()
        writer = csv.writer(buffer, quoting=csv.QUOTE_STRINGS)
        titles = (name + part for name in self.names for part in parts)
        writer.writerow(["runs", "seeds", "set", *keys, *titles])
        for group in self.groups:
            row = [group.name, len(group.runs), group.runs[0].set_name, *map(group.setting, keys)]
            for name in self.names:
                first = dict(next(iter(group.scores(name)), {}))
                row += [*group.summary(name), *map(first.get, ("real", "images", "network"))]
            writer.writerow(map(_csv_cell, row))
        text = buffer.getvalue()
        return text.encode("ascii" if text.isascii() else "utf-8-sig")

    def latex(self) -> bytes:
        """A `tabular` to \\input. Runs of several recipes differ in too many settings to list."""
        methods = {group.setting("method") for group in self.groups}
        keys = self.settings if len(methods) == 1 and len(self.settings) <= 4 else []

        def line(words: Sequence[str], numbers: Sequence[str] = ()) -> str:
            return " & ".join([*map(for_latex, words), *numbers]) + r" \\"

        lines = [
            LATEX_HEAD,
            rf"\begin{{tabular}}{{{'l' * (1 + len(keys))}r{'r' * len(self.names)}}}",
        ]
        titles = [verdict.TITLES[name] for name in self.names]
        lines += [r"\toprule", line(["Runs", *keys, "Seeds", *titles]), r"\midrule"]
        for group in self.groups:
            words = [group.name, *(shown(group.setting(key)) for key in keys), str(len(group.runs))]
            lines.append(line(words, [_latex_number(n, *group.summary(n)) for n in self.names]))
        lines += [r"\midrule"] * bool(self.real_rows)
        for name, row in self.real_rows:
            numbers = [_latex_number(n, row[n]["real"] if n in row else None) for n in self.names]
            lines.append(line([f"Real images of {name}", *[""] * (len(keys) + 1)], numbers))
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""]).encode()
