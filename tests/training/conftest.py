import shutil
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import jobs
from t2i_dist.runtime import signals
from t2i_dist.training.trainer import Trainer


@pytest.fixture
def run(trained, overrides, tmp_path):
    """A copy of a finished run with checkpoints at 2, 4 and 6, and its command."""
    folder = shutil.copytree(trained("diffusion"), tmp_path / "run")

    def train(*extra):
        return jobs.command("train", *overrides("diffusion", folder, "checkpoint.every=2", *extra))

    return SimpleNamespace(folder=folder, train=train)


@pytest.fixture
def stop_at(monkeypatch):
    """`with stop_at(step):` training in this process gets a real TERM during that step."""

    @contextmanager
    def arrange(last):
        step = Trainer.step

        def interrupted(trainer, number, *rest):
            if number == last:
                signal.raise_signal(signal.SIGTERM)
            return step(trainer, number, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "step", interrupted)
            yield
        signals.received.clear()

    return arrange
