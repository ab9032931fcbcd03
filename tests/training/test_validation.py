"""The held-out check is cheap, and its cost is not hidden."""

import itertools
from types import SimpleNamespace

import pytest

import jobs
from t2i_dist.report.findings import read_curves
from t2i_dist.training import monitor
from t2i_dist.training.validation import Validator

SPY = """
import os, sys
import torch.distributed as dist
from t2i_dist.commands import cli
from t2i_dist.training import setup, validation

built, reduced, inside = [], [], []
build, reduce, validate = setup.build_method, dist.all_reduce, validation.Validator.validate

def spied_validate(*arguments):
    inside.append(True)
    validate(*arguments)
    inside.clear()

def spied_reduce(tensor, *arguments, **options):
    reduced.extend(tensor.device.type for _ in inside)
    return reduce(tensor, *arguments, **options)

setup.build_method = lambda *given, **named: built.extend(inside) or build(*given, **named)
dist.all_reduce, validation.Validator.validate = spied_reduce, spied_validate
cli.main(["train", *sys.argv[1:]])
print(f"rank {os.environ['RANK']} built {len(built)} and reduced {reduced}", flush=True)
"""


def test_only_rank_0_builds_a_model_and_the_ema_stays_on_the_gpus(null_gpu, overrides, tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    extra = ["log.held_out_every=1", "engine.compile=false", "engine.graph=false"]
    settings = overrides("diffusion", tmp_path / "run", *extra, "engine.zero_stage=1", steps=2)
    line = [*null_gpu, *jobs.launcher("spy", 2), *settings]
    output = jobs.finish(jobs.start(line, tmp_path, NULLGPU_COUNT="2"))
    assert "rank 0 built 1 and reduced ['cuda', 'cuda']" in output
    assert "rank 1 built 0 and reduced ['cuda', 'cuda']" in output


def test_the_held_out_check_counts_in_the_logged_rate(overrides, tmp_path, monkeypatch):
    """On a clock that moves 1,000 s in each check, and hardly otherwise."""
    checks, ticks = [], itertools.count()
    clock = SimpleNamespace(perf_counter=lambda: 1000 * len(checks) + next(ticks) / 1000)
    monkeypatch.setattr(monitor, "time", clock)
    monkeypatch.setattr(Validator, "_held_out", lambda _: checks.append(None) or {})
    assert jobs.command("train", *overrides("diffusion", tmp_path, "log.held_out_every=2")) == 0
    curves = read_curves(tmp_path)
    assert curves[monitor.SECONDS][6] == pytest.approx(2000, abs=1)
    assert min(curves["speed/images_per_second"].values()) < 0.1
