"""`train --dry-run`."""

import pytest
import yaml

import jobs
from t2i_dist import api
from t2i_dist.runs import model_file
from t2i_dist.runtime import hardware
from t2i_dist.training import forecast, inputs


@pytest.fixture(autouse=True)
def brief(monkeypatch, tmp_path):
    monkeypatch.setattr(forecast, "TIMED_SECONDS", 0)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("recipe", ["dcgan", "latent-diffusion"])
def test_it_shows_what_train_would_use_and_writes_nothing(
    recipe, trained, overrides, tiny_data, tmp_path, capsys
):
    real, words = trained(recipe), overrides(recipe, "run", "checkpoint.every=2", "data.flip=true")
    latents = set(tiny_data.glob("latents-*"))
    assert jobs.command("train", "--dry-run", "--config", recipe, *words) == 0
    settings, _, figures = capsys.readouterr().out.partition("\n\n")
    expected = yaml.safe_load((real / "config.yaml").read_text())
    expected["run"]["dir"], expected["data"]["flip"] = "run", True
    assert yaml.safe_load(settings) == expected
    state = jobs.state(real)
    count = sum(len(each) for name, each in state.items() if name.startswith("momentum/"))
    assert f"Weights: {count:,} are trained" in figures
    assert "for 6 steps of 10 images, going by timed steps" in figures
    assert "Export to diffusers: no, as" in figures
    assert not list(tmp_path.iterdir()) and set(tiny_data.glob("latents-*")) == latents


def test_it_knows_how_far_a_run_has_come_and_whose_it_is(run, overrides, capsys):
    before, words = jobs.snapshot(run.folder), overrides("diffusion", run.folder)
    found = api.dry_run(settings=words)
    assert (found.first_step, found.seconds) == (7, 0) and "has finished" in str(found)
    method = model_file.read(run.folder).method()
    assert found.model_weights == sum(each.numel() for each in method.parameters())
    assert "4 steps" in str(api.dry_run(settings=[*words, "train.steps=10"]))
    assert run.train("--dry-run", "optim.lr=0.5") == 1
    assert "belongs to another run" in capsys.readouterr().err
    assert jobs.snapshot(run.folder) == before


def test_a_slow_or_too_large_run_is_worked_out_without_steps(overrides, monkeypatch):
    monkeypatch.setattr(forecast, "LONGEST_TIMED_STEP", 0)
    monkeypatch.delattr(forecast, "build")
    words = [word for word in overrides("diffusion", "run") if "train.steps" not in word]
    slow = api.dry_run(settings=[*words, "train.minutes=60"])
    assert not slow.measured and slow.seconds == pytest.approx(3600, rel=0.01)
    monkeypatch.setattr(hardware, "total_memory", lambda _: 10 * slow.weights)
    large = api.dry_run(settings=words)
    assert (large.seconds, large.memory) == (None, 20 * slow.weights)
    assert "would run out of memory" in str(large)


def test_the_default_set_is_prepared_aside_and_removed(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "prepare", lambda _, out, __: out.symlink_to(tiny_data))
    assert api.dry_run(settings=jobs.TINY_UNET).config.data.dir == "data/mnist"
    assert not list(tmp_path.iterdir())
