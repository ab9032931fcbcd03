import base64
import csv
import re
import shutil
import warnings
from xml.etree import ElementTree

import numpy as np
import pytest

import jobs
from t2i_dist.evaluation import kept
from t2i_dist.report import escaping, findings

ODD = "=1+1 & 50%_<i>七"


def test_seeds_are_averaged_and_text_stays_text(trained, overrides, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = [("七 <b>سبعة</b>", np.zeros((2, 4, 4, 1), np.uint8))]
    monkeypatch.setattr(findings, "_sample", lambda *_: (shown, 1.0))  # which takes a second
    shutil.copytree(trained("diffusion"), "a")
    for name, change in [("b", "run.seed=1"), (ODD, "optim.lr=0.01")]:
        assert jobs.command("train", *overrides("diffusion", name, change)) == 0
    (tmp_path / "paper.tex").write_text("mine")
    early, words = "a/checkpoints/step-00000002", ["--count", 6, "--out", "paper.html"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        assert jobs.command("report", "a", ODD, "b", early, *words) == 0

    text = (tmp_path / "paper.csv").read_text("utf-8-sig")
    both, odd, checkpoint = csv.DictReader(text.splitlines())
    assert [(row["runs"], row["seeds"], row["step"]) for row in (both, odd, checkpoint)] == [
        ("a, b", "2", "6"),
        (f"'{ODD}", "1", "6"),
        (early, "1", "2"),
    ]
    assert [key for key in both if "." in key] == ["optim.lr"]
    each = [kept.recall(tmp_path / name)[0].scores["novelty"]["mean"] for name in "ab"]
    mean, spread = np.mean(each), np.std(each, ddof=1)
    assert [float(both["novelty"]), float(both["novelty_std"])] == pytest.approx([mean, spread])
    assert (odd["optim.lr"], odd["novelty_std"]) == ("0.01", "")

    latex = (tmp_path / "paper.1.tex").read_text()
    assert r"=1+1 \& 50\%\_\textless{}i\textgreater{}七 & 6 & 0.01 & 1 & " in latex
    places = 3 if mean < 10 else 2
    assert rf"{mean:.{places}f} $\pm$ {spread:.{places}f}" in latex
    rows = [line for line in latex.splitlines() if line.endswith(r"\\")]
    columns = len(re.search(r"begin\{tabular\}\{(\w+)", latex)[1])
    assert [row.count(" & ") for row in rows] == [columns - 1] * 5

    page = (tmp_path / "paper.html").read_text()
    assert "七 &lt;b&gt;سبعة&lt;/b&gt;" in page and "<i>" not in page
    assert re.findall(r"<tr><td>([a-z.]{4,})</td>", page) == ["step", "run.seed", "optim.lr"]
    chart = base64.b64decode(re.search(r'svg\+xml;base64,([^"]*)', page)[1])
    assert ODD in ElementTree.fromstring(chart).itertext()

    # Our own tables are replaced, and one that the user has edited is not.
    (tmp_path / "paper.csv").write_text(text + "a note")
    assert jobs.command("report", "a", *words) == 0
    tables = {
        path.name: path.read_text() for path in tmp_path.glob("paper*") if path.suffix != ".html"
    }
    assert tables.keys() == {"paper.tex", "paper.1.tex", "paper.csv", "paper.1.csv"}
    assert (tables["paper.tex"], tables["paper.csv"]) == ("mine", text + "a note")
    assert "七" not in tables["paper.1.tex"] + tables["paper.1.csv"]
    assert jobs.command("report", "a", "--out", "paper.tex") == 1


@pytest.mark.parametrize("text", ["=A1", "+1", "-1", "@x", "\t=A1", " =A1", "\uff1dA1"])
def test_no_cell_is_a_formula(text):
    assert escaping.for_spreadsheet(text) == "'" + text.replace("\t", " ")


def test_latex_runs_nothing():
    escaped = escaping.for_latex("[\\input{x}--^^5c~#$\n")
    assert escaped == (
        r"{[}\textbackslash{}input\{x\}-{}-\textasciicircum{}\textasciicircum{}5c"
        r"\textasciitilde{}\#\$ "
    )
