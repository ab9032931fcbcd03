"""Changing train.steps, on purpose or by a slip, never loses a model."""

import shutil
import signal

import pytest

import jobs
from t2i_dist.runs import layout, model_file, recipes

STOPPED = 128 + signal.SIGTERM


def steps(folder):
    return [layout.step_of(path) for path in layout.checkpoint_folders(folder)]


def model(folder):
    return (folder / layout.MODEL).read_bytes()


def test_a_finished_model_stays_until_a_longer_run_finishes(run, stop_at, capsys):
    finished = model(run.folder)
    with stop_at(13):
        assert run.train("train.steps=16", "checkpoint.keep=1") == STOPPED
    assert (model(run.folder), steps(run.folder)) == (finished, [6, 13])
    assert model_file.read(run.folder / layout.LATEST).metadata.step == 13

    assert run.train() == 0
    assert "train.steps=16 returns to them" in capsys.readouterr().out
    assert (model(run.folder), steps(run.folder)) == (finished, [6, 13])

    assert run.train("train.steps=16", "checkpoint.keep=1") == 0
    assert "Resuming from step 13" in capsys.readouterr().out
    assert (model_file.read(run.folder).metadata.step, steps(run.folder)) == (16, [6, 16])
    assert not (run.folder / layout.LATEST).exists()


def test_a_run_goes_back_and_forth_between_its_lengths(run):
    models = {6: model(run.folder)}
    assert run.train("train.steps=12", "checkpoint.keep=1") == 0
    models[12], kept = model(run.folder), jobs.snapshot(run.folder / layout.CHECKPOINTS)
    for length in (6, 12, 6):
        assert run.train(f"train.steps={length}") == 0
        assert model(run.folder) == models[length]
    assert jobs.snapshot(run.folder / layout.CHECKPOINTS) == kept


def test_the_length_that_was_meant_ends_as_if_there_had_been_no_slip(
    run, overrides, stop_at, tmp_path
):
    meant = shutil.copytree(run.folder, tmp_path / "meant")
    assert jobs.command("train", *overrides("diffusion", meant, steps=9)) == 0
    with stop_at(12):
        assert run.train("train.steps=90", "checkpoint.keep=1") == STOPPED
    assert run.train("train.steps=9", "checkpoint.keep=1") == 0
    assert (model(run.folder), steps(run.folder)) == (model(meant), [6, 9, 12])


def test_a_command_without_train_steps_means_the_runs_first_length(run, overrides):
    finished, settings = model(run.folder), overrides("diffusion", run.folder)
    first_command = [word for word in settings if not word.startswith("train.steps")]
    assert run.train("train.steps=8") == 0
    assert recipes.resolve("diffusion", first_command).train.steps == 6
    assert jobs.command("train", *first_command) == 0
    assert model(run.folder) == finished


def test_a_slip_towards_fewer_steps_loses_nothing(run, capsys):
    before = jobs.snapshot(run.folder)
    assert run.train("train.steps=1") == run.train("train.steps=5") == 1
    assert capsys.readouterr().err.count("It can go back to 2, 4, 6.") == 2
    assert jobs.snapshot(run.folder) == before
    assert run.train("train.steps=4") == 0
    assert "had not fully decayed" in capsys.readouterr().out
    assert model_file.read(run.folder).metadata.step == 4
    assert run.train() == 0
    assert (model(run.folder), steps(run.folder)) == (before[layout.MODEL], [2, 4, 6])


def test_an_unfinished_run_can_be_shortened(overrides, stop_at, tmp_path):
    with stop_at(2):
        assert jobs.command("train", *overrides("diffusion", tmp_path, steps=40)) == STOPPED
    assert jobs.command("train", *overrides("diffusion", tmp_path, steps=4)) == 0
    assert model_file.read(tmp_path).metadata.finished


@pytest.mark.parametrize("name", ["manifest.json", "rank-00000.safetensors"])
def test_a_damaged_last_checkpoint_leaves_the_finished_model(run, stop_at, name, capsys):
    finished, weights = model(run.folder), model_file.read(run.folder).fingerprint
    (run.folder / "checkpoints/step-00000006" / name).write_bytes(b"")
    assert run.train() == 0
    assert "The model is whole" in capsys.readouterr().out
    with stop_at(8):
        assert run.train("train.steps=20") == STOPPED
    assert model(run.folder) == finished
    assert run.train("sample.guidance=5") == 0
    changed = model_file.read(run.folder)
    assert (changed.fingerprint, changed.metadata.spec.sample.guidance) == (weights, 5)
