"""Files that released versions wrote must open, whole, for good. Never write these anew.

formats/1.tar.xz holds a prepared set, and for each method a run that stopped at step 2, on two
ranks at ZeRO stage 3, with the image that its own release made from it.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import jobs
import t2i_dist
from t2i_dist.data.prepared import Prepared
from t2i_dist.runs import model_file, recipes
from t2i_dist.runtime import world
from t2i_dist.training import checkpoints, preflight, saving
from t2i_dist.training.trainer import Trainer

IN_FORMAT_1 = [recipe for recipe in jobs.METHODS if recipe != "transformer"]


@pytest.fixture(scope="module", params=[1])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).with_name("formats") / f"{request.param}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def test_a_stored_set_opens(stored, digits):
    data = Prepared(stored / "data")
    data.check(list(data.manifest["files"]))
    np.testing.assert_array_equal(
        data.test.images(np.arange(1))[0, ..., 0], digits[0][1, 5:-6, 5:-6]
    )
    assert data.strings(data.test.first_captions(np.arange(1))) == ["2"]


@pytest.mark.parametrize("recipe", IN_FORMAT_1)
def test_a_stored_run_draws_the_same_image_and_resumes(stored, recipe, tmp_path, monkeypatch):
    expected = json.loads((stored / "expected.json").read_text())[recipe]
    monkeypatch.chdir(stored)
    if recipe != "autoencoder":
        [image] = t2i_dist.load(recipe, precision="fp32").generate("2")
        assert np.abs(np.array(image, int) - expected["image"]).max() <= 1
    run = shutil.copytree(recipe, tmp_path / "run")
    arguments = ["--config", run / "config.yaml", f"run.dir={run}", "train.steps=3"]
    assert jobs.command("train", *arguments) == 0
    assert model_file.read(run).metadata.step == 3
    # A later step need not equal the old release's, but it starts from the same state.
    before, after = jobs.state(stored / recipe), jobs.state(run)
    assert after.keys() == before.keys()
    assert all(float(value) == 3 for name, value in after.items() if name.startswith("updates/"))
    assert (
        jobs.snapshot(stored / recipe / "checkpoints").items()
        <= jobs.snapshot(run / "checkpoints").items()
    )


@pytest.mark.parametrize("recipe", IN_FORMAT_1)
def test_a_stored_checkpoint_loads_bit_for_bit(stored, recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(stored)
    config = recipes.resolve(f"{recipe}/config.yaml", [f"run.dir={tmp_path}"])
    with world.join() as ranks:
        saved, _ = checkpoints.newest(stored / recipe, ranks)
        saver = saving.Saver(Trainer(config, preflight.check(config, 1), saved, ranks), None, 0)
        saver.save(2, 0, None)
        saver.wait()
    torch.testing.assert_close(jobs.state(tmp_path), jobs.state(stored / recipe), rtol=0, atol=0)
