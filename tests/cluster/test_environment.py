"""launch/environment.sh, in a checkout of its own where nothing is installed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jobs

ROOT = Path(__file__).parents[2]
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def enter(tmp_path):
    (tmp_path / "launch").mkdir()
    shutil.copy(ROOT / "launch/environment.sh", tmp_path / "launch")
    (tmp_path / ".python-version").write_text(f"{VERSION}\n")
    (tmp_path / "pyproject.toml").touch()
    program(tmp_path / ".venv/bin/python", "echo 3.9")

    def run(python, status):
        line = ["bash", "-euc", "pip() { :; }; source launch/environment.sh"]
        return jobs.finish(jobs.start(line, tmp_path, PYTHON=str(python)), status)

    return run


def test_an_old_python_is_named_and_the_venv_is_kept(enter, tmp_path):
    old = program(tmp_path / "old", "echo 3.9")
    assert f"needs Python {VERSION} or newer, and {old} is 3.9." in enter(old, 1)
    assert (tmp_path / ".venv/bin/python").exists()


def test_a_venv_of_an_old_python_is_remade_once(enter, tmp_path):
    assert f"Remaking .venv with Python {VERSION}." in enter(sys.executable, 0)
    found = subprocess.check_output([tmp_path / ".venv/bin/python", "--version"], text=True)
    assert found.startswith(f"Python {VERSION}.")
    assert enter(sys.executable, 0) == ""
