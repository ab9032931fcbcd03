"""Validating and saving hold no second model, and their cost is not hidden."""

import errno
import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import jobs
from t2i_dist.report.findings import read_curves
from t2i_dist.runs import layout
from t2i_dist.training import averaged, checkpoints, monitor
from t2i_dist.training.trainer import Trainer
from t2i_dist.training.validation import Validator


@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.exhaustive), 3])
def test_a_sharded_average_validates_and_exports_as_a_whole_one_does(stage, overrides, tmp_path):
    def settings(name):
        return overrides("diffusion", tmp_path / name, "log.held_out_every=3")

    assert jobs.command("train", *settings("whole")) == 0
    line = [*jobs.launcher("t2i_dist.train", 2), *settings("sharded")]
    jobs.finish(jobs.start([*line, f"engine.zero_stage={stage}"]))
    whole, sharded = (read_curves(tmp_path / name) for name in ("whole", "sharded"))
    assert sharded["held_out/loss"] == pytest.approx(whole["held_out/loss"], rel=1e-4)
    assert 0 <= min(sharded["time/share_waiting_for_data"].values()) < 1
    previews = [Image.open(layout.preview(tmp_path / name, 6)) for name in ("whole", "sharded")]
    assert np.abs(np.subtract(*previews, dtype=int)).max() <= 1


def test_a_sampler_can_take_gradients_through_a_sharded_average():
    """As `guide` does. The layer's weights are released before the backward pass."""
    whole = nn.Sequential(nn.LayerNorm(3))
    own = {name: nn.init.normal_(p).detach() for name, p in whole.named_parameters()}
    engine = SimpleNamespace(
        phase=SimpleNamespace(network=""),
        plan=SimpleNamespace(stage=1),
        world=SimpleNamespace(size=2, add=lambda flat: flat),
        shapes={name: tensor.shape for name, tensor in own.items()},
        ema=SimpleNamespace(tensors=own, statistics=[], flat=torch.empty(0)),
        optimizer=SimpleNamespace(pieces=dict.fromkeys(own, SimpleNamespace(within=lambda t: t))),
    )
    averaged.attach(hollow := nn.Sequential(nn.LayerNorm(3)), [engine])
    x = torch.randn(2, 3, requires_grad=True)
    found, expected = (torch.autograd.grad(net(x).square().sum(), x) for net in (hollow, whole))
    torch.testing.assert_close(found, expected)
    assert not sum(parameter.numel() for parameter in hollow.parameters())


def test_steps_go_on_during_a_save_and_its_failure_stops_the_run(
    overrides, tmp_path, monkeypatch, capsys
):
    later_step, step = threading.Event(), Trainer.step

    def noted(trainer, number, *rest):
        if number == 4:
            later_step.set()
        return step(trainer, number, *rest)

    def slow_and_full(*_):
        assert later_step.wait(jobs.DEADLINE)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Trainer, "step", noted)
    monkeypatch.setattr(checkpoints, "save", slow_and_full)
    assert jobs.command("train", *overrides("diffusion", tmp_path, "checkpoint.every=3")) == 1
    assert "No space left" in capsys.readouterr().err


def test_the_held_out_check_counts_in_the_logged_rate(overrides, tmp_path, monkeypatch):
    """On a clock that moves 1,000 s in each check, and hardly otherwise."""
    checks, ticks = [], itertools.count()
    clock = SimpleNamespace(perf_counter=lambda: 1000 * len(checks) + next(ticks) / 1000)
    monkeypatch.setattr(monitor, "time", clock)
    monkeypatch.setattr(Validator, "_held_out", lambda _: checks.append(None))
    assert jobs.command("train", *overrides("diffusion", tmp_path, "log.held_out_every=2")) == 0
    curves = read_curves(tmp_path)
    assert curves[monitor.SECONDS][6] == pytest.approx(2000, abs=1)
    assert min(curves["speed/images_per_second"].values()) < 0.1
