import errno
import sys
from pathlib import Path

import pytest

import jobs


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new/out"


@pytest.fixture
def sample(trained, out):
    def run(prompt, count):
        return jobs.command(
            "sample", trained("dcgan"), "-p", prompt, "--count", count, "--out", out
        )

    return run


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("call", ["write_bytes", "write_text", "replace"])
def test_a_failure_at_any_write_changes_nothing(sample, out, earlier, call, tmp_path, monkeypatch):
    assert not earlier or sample("1", 3) == 0
    before, real, left = jobs.snapshot(tmp_path), getattr(Path, call), [0]

    def failing(path, *arguments):
        left[0] -= 1
        if left[0] == -1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, *arguments)

    monkeypatch.setattr(Path, call, failing)
    failures = 0
    while sample("2", 2):
        assert (jobs.snapshot(tmp_path), out.parent.exists()) == (before, earlier)
        failures = left[0] = failures + 1
    assert failures >= 3
    assert sorted(jobs.snapshot(out)) == [
        *(".samples", "grid.png", "images/000000.png", "images/000001.png", "metadata.jsonl")
    ]


@pytest.mark.parametrize("name", ["images/000002.png", "images/000000.png", "metadata.jsonl"])
def test_a_users_added_or_changed_file_is_not_overwritten(sample, out, name, capsys):
    assert sample("1", 2) == 0
    (out / name).write_text("mine")
    before = jobs.snapshot(out)
    assert sample("2", 3) == 1
    assert f"{name} was not written by `sample`" in capsys.readouterr().err
    assert jobs.snapshot(out) == before


def test_a_users_other_files_stay_beside_an_earlier_releases_samples(sample, out):
    assert sample("1", 2) == 0
    (out / ".samples").write_text("images/000000.png\nimages/000001.png")
    (out / "images/mine.png").write_text("mine")
    assert sample("2", 1) == 0
    assert sorted(jobs.snapshot(out / "images")) == ["000000.png", "mine.png"]


HOLD = """
import pathlib, sys, time
from t2i_dist.runtime import files
with files.lock(pathlib.Path(sys.argv[1], ".samples.lock")):
    print(flush=True)
    time.sleep(300)
"""


def test_a_second_job_is_refused(sample, out, capsys):
    first = jobs.start([sys.executable, "-c", HOLD, out])
    try:
        first.stdout.readline()
        assert sample("1", 1) == 1
    finally:
        jobs.kill(first)
    assert "Another job is writing samples" in capsys.readouterr().err
    assert sample("1", 1) == 0
