"""Mistakes are found before a run starts or is queued, and leave nothing behind."""

import shutil

import pytest
import torch
import yaml

import jobs
from t2i_dist.methods.flow import Flow


@pytest.fixture
def empty(tmp_path, monkeypatch):
    (folder := tmp_path / "empty").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("command", [["train"], ["submit", "--cluster", "a100", "--dry-run"]])
def test_a_bad_start_from_is_refused(command, trained, overrides, empty, capsys):
    for source, message in [
        ("nowhere", "no model at nowhere"),
        (trained("dcgan"), "has none of the networks"),
        (trained("diffusion"), "does not fit this model"),
    ]:
        settings = overrides("diffusion", "runs/new", f"start_from={source}", "model.width=12")
        assert jobs.command(*command, *settings) == 1
        assert message in capsys.readouterr().err
        assert not list(empty.iterdir())


def test_a_dry_run_checks_start_from_before_mnist_is_prepared(trained, empty, capsys):
    arguments = ["--cluster", "a100", "--dry-run", f"start_from={trained('dcgan')}"]
    assert jobs.command("submit", *arguments) == 1
    assert "has none of the networks" in capsys.readouterr().err
    assert not list(empty.iterdir())


@pytest.mark.parametrize("moment", ["building", "the first step"])
def test_a_failed_start_leaves_no_run_folder(moment, overrides, empty, monkeypatch, capsys):
    loss = Flow.loss

    def greedy(method, batch):
        if moment == "building" or len(batch.images) == 10:
            torch.empty(2**60, dtype=torch.uint8)
        return loss(method, batch)

    monkeypatch.setattr(Flow, "loss", greedy)
    assert jobs.command("train", *overrides("diffusion", "runs/new")) == 1
    assert "Out of memory" in capsys.readouterr().err
    assert not list(empty.iterdir())


def test_a_student_takes_its_teachers_set(trained, tiny_data, overrides, empty):
    settings = [w for w in overrides("distill", "run", steps=1) if not w.startswith("data.dir")]
    assert jobs.command("train", "--config", "distill", *settings) == 0
    config = yaml.safe_load((empty / "run/config.yaml").read_text())
    assert config["data"]["dir"] == str(tiny_data.resolve())
    assert [path.name for path in empty.iterdir()] == ["run"]


def test_a_teacher_without_its_set_does_not_prepare_mnist(
    trained, empty, tmp_path, monkeypatch, capsys
):
    alone = shutil.copy(trained("diffusion") / "model.safetensors", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for teacher, message in [(alone, "Name it with data.dir"), ("nowhere", "teacher is missing")]:
        assert jobs.command("train", "--config", "distill", f"teacher={teacher}") == 1
        assert message in capsys.readouterr().err
    assert not list(empty.iterdir())
