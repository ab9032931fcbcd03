"""Files that released versions wrote must open, whole, for good. Never write these anew.

formats/1.tar.xz holds a prepared set, and for each method a run that stopped at step 2, on two
ranks at ZeRO stage 3, with the image and the further step that its own release made from it.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import jobs
import t2i_dist
from t2i_dist.data.prepared import Prepared
from t2i_dist.models.text_reader import TextReader
from t2i_dist.runs import model_file, recipes
from t2i_dist.runtime import world
from t2i_dist.training import checkpoints, loop
from t2i_dist.training.trainer import Trainer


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


def read_as_the_first_release_did(reader, text, read=TextReader.forward):
    """The same values, but a labelled set's images also send the reader their gradient."""
    context = F.silu(reader.narrow(reader.standardise.tokens(text)[0]))
    return read(reader, text)._replace(context=context)


@pytest.mark.parametrize("recipe", jobs.METHODS)
def test_a_stored_run_draws_the_same_image_and_resumes(stored, recipe, tmp_path, monkeypatch):
    expected = json.loads((stored / "expected.json").read_text())[recipe]
    monkeypatch.chdir(stored)
    if recipe != "autoencoder":
        [image] = t2i_dist.load(recipe, precision="fp32").generate("2")
        assert np.abs(np.array(image, int) - expected["image"]).max() <= 1
    if recipe in ("diffusion", "latent-diffusion"):
        monkeypatch.setattr(TextReader, "forward", read_as_the_first_release_did)
    found = jobs.norms_a_step_later(stored / recipe, tmp_path / "run")
    assert model_file.read(tmp_path / "run").card.step == 3
    assert found == pytest.approx(expected["norms"], rel=1e-2, abs=1e-4)


@pytest.mark.parametrize("recipe", jobs.METHODS)
def test_a_stored_checkpoint_loads_bit_for_bit(stored, recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(stored)
    config = recipes.resolve(f"{recipe}/config.yaml", [f"run.dir={tmp_path}"])
    with world.join() as ranks:
        saved, _ = checkpoints.newest(stored / recipe / "checkpoints", ranks)
        Trainer(config, loop.check(config, 1), saved, ranks).save(2, 0)
    torch.testing.assert_close(jobs.state(tmp_path), jobs.state(stored / recipe), rtol=0, atol=0)
