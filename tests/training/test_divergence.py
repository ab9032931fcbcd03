"""Real runs at rates that are far too high, and healthy ones that must raise no alarm."""

import signal

import numpy as np
import pytest

import jobs
import t2i_dist
from t2i_dist.report.findings import read_curves
from t2i_dist.runs.checkpoint import history
from t2i_dist.training import health, loop

OFTEN = ["checkpoint.every=4", "checkpoint.keep=2"]


def raise_rates(monkeypatch, factor):
    """After eight healthy steps, the learning rates are this many times the recipe's."""
    monkeypatch.setattr(loop, "rate", lambda config, step: 1 if step <= 8 else factor)


@pytest.mark.parametrize(("factor", "message"), [(100, "diverged"), (10**5, "no longer finite")])
def test_an_exploding_loss_stops_the_run_at_its_last_healthy_state(
    overrides, stop_at, tmp_path, capsys, monkeypatch, factor, message
):
    raise_rates(monkeypatch, factor)

    def train(name):
        settings = overrides("diffusion", tmp_path / name, *OFTEN, steps=20)
        return jobs.command("train", *settings)

    assert train("unbroken") == 1
    output, error = capsys.readouterr()
    assert "Finished" not in output
    assert message in error
    assert "checkpoint of step 8 and the model are kept" in error
    assert "Try lower rates" in error
    events = read_curves(tmp_path / "unbroken")["loss/flow"]
    assert not all(loss < 1e6 * events[1] for loss in events.values())
    assert [each["step"] for each in history(tmp_path / "unbroken")] == [4, 8]

    with stop_at(6):
        assert train("resumed") == 128 + signal.SIGTERM
    assert train("resumed") == 1
    assert capsys.readouterr().err == error.replace("unbroken", "resumed")
    jobs.assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


def test_a_collapsed_gan_keeps_a_model_that_still_varies(overrides, tmp_path, monkeypatch, capsys):
    raise_rates(monkeypatch, 2000)
    monkeypatch.setattr(health, "HIGH_LOSS", np.inf)  # its loss would give it away as well
    settings = overrides("dcgan", tmp_path, *OFTEN, steps=80)
    assert jobs.command("train", "--config", "dcgan", *settings) == 1
    output, error = capsys.readouterr()
    assert "Finished" not in output
    assert "the generator has collapsed" in error
    assert "the model are kept" in error
    images = t2i_dist.load(tmp_path).generate(["0", "1", "2"] * 4)
    assert len({image.tobytes() for image in images}) > 6


def test_a_run_that_diverged_before_any_save_can_start_again_in_place(overrides, tmp_path, capsys):
    assert jobs.command("train", *overrides("diffusion", tmp_path, "optim.lr=50")) == 1
    assert "Nothing was saved" in capsys.readouterr().err
    assert jobs.command("train", *overrides("diffusion", tmp_path)) == 0


def test_a_passing_spike_only_puts_a_save_off():
    judge = health.Health(print, None)
    judge.check({1: {"loss/a": 2}, **{n: {"loss/a": 1e4} for n in range(2, 9)}}, True, False)
    assert judge.spiking
    judge.check({9: {"loss/a": 1}}, True, False)
    assert judge.spiking
    judge.check({n: {"loss/a": 1} for n in range(10, 10 + health.WINDOW)}, True, True)
    assert not judge.spiking


def test_a_first_loss_near_zero_raises_no_alarm():
    judge = health.Health(print, 1e-9)
    judge.check({n: {"loss/a": 0.5} for n in range(1, 100)}, True, True)
    assert not judge.spiking


@pytest.mark.parametrize("recipe", ["dcgan", "paper-dcgan", "distill"])
def test_early_steps_are_no_collapse(recipe, overrides, tmp_path):
    settings = overrides(recipe, tmp_path, "checkpoint.every=1", steps=3)
    assert jobs.command("train", "--config", recipe, *settings) == 0


def test_one_image_is_a_collapse_only_where_real_images_differ(digits):
    real = digits[0][:100, ..., None]
    same, blank = real[:1].repeat(100, 0), np.full_like(real, 127)
    assert health.collapsed(same, real, 1)
    assert health.collapsed(np.zeros_like(real), real, 1)
    assert not health.collapsed(same, same, 10**6)
    assert not health.collapsed(real[:10].repeat(10, 0), real, 10**6)  # one image a caption
    assert [health.collapsed(blank, real, step) for step in (1, 10**6)] == [False, True]
