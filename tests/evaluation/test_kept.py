"""What evaluations leave behind: a run's scores, and the user's cache."""

import json
import shutil

import pytest

import jobs
from t2i_dist.evaluation import evaluator, kept
from t2i_dist.runs import layout

QUICK = ["--metrics", "accuracy,novelty"]


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained("diffusion"), tmp_path / "run")


def test_scores_are_kept_by_step_count_and_sampler(run, overrides, tmp_path, monkeypatch):
    for options in (
        ["--count", 6],
        ["--count", 9],
        ["--count", 6, "--guidance", 4],
        ["--count", 6],
    ):
        assert jobs.command("evaluate", run, *QUICK, *options) == 0
    with monkeypatch.context() as patch:
        patch.delattr(evaluator, "evaluate")  # the report needs to compute nothing
        assert jobs.command("report", run, "--count", 9, "--out", tmp_path / "report.html") == 0
    assert jobs.command("train", *overrides("diffusion", run, steps=7)) == 0
    assert jobs.command("evaluate", run, *QUICK, "--count", 6) == 0
    found = [(each.step, each.count, each.sampling.guidance == 4) for each in kept.recall(run)]
    assert found == [(6, 9, False), (6, 6, True), (6, 6, False), (7, 6, False)]


def test_damaged_scores_and_cache_entries_are_made_again(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))

    def results():
        options = ["--count", 6, "--json", tmp_path / "out.json"]
        assert jobs.command("evaluate", run, *QUICK, *options) == 0
        assert jobs.command("sample", run, "-p", "a new prompt", "--out", tmp_path / "out") == 0
        return json.loads((tmp_path / "out.json").read_text()), jobs.snapshot(tmp_path / "out")

    expected = results()
    entries = [*cache.glob("t2i-dist/evaluation/*"), *cache.glob("t2i-dist/prompts/*")]
    assert {path.parent.name for path in entries} == {"evaluation", "prompts"}
    for number, path in enumerate(reversed(entries)):
        content = path.read_bytes()
        path.write_bytes(content[:-200].ljust(len(content), b"\0") if number % 2 else b"")
    assert results() == expected

    [path] = (run / layout.SCORES).iterdir()
    path.write_text(path.read_text().replace('"mean": ', '"mean": -'))
    (run / ".scores.json").write_text('{"of": "')  # an earlier release's, cut short
    assert kept.recall(run) == []
    assert jobs.command("report", run, "--count", 6, "--out", tmp_path / "report.html") == 0
    assert kept.recall(run)[0].scores["novelty"] == expected[0]["novelty"]
