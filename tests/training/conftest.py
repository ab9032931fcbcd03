import shutil
from types import SimpleNamespace

import pytest

import jobs


@pytest.fixture
def run(trained, overrides, tmp_path):
    """A copy of a finished run with checkpoints at 2, 4 and 6, and its command."""
    folder = shutil.copytree(trained("diffusion"), tmp_path / "run")

    def train(*extra):
        return jobs.command("train", *overrides("diffusion", folder, "checkpoint.every=2", *extra))

    return SimpleNamespace(folder=folder, train=train)
