"""examples/walkthrough.ipynb, cell by cell, with tiny sizes in place of its parameters."""

import json
import shutil

import pytest

import jobs
from t2i_dist.runs import model_file

SETTINGS = dict(word.split("=") for word in jobs.TINY["transformer"])
SETTINGS |= {"train.batch_size": 8, "optim.warmup": 2}
SHORT = {"STYLE": "Fluent", "IMAGES": 40, "SIZE": 16, "STEPS": 20, "NEW_IMAGES": 24, "SCORED": 4}
SHORT |= {"SETTINGS": SETTINGS, "PROMPTS": ["red heart"]}


@pytest.mark.skipif(not shutil.which("npm"), reason="the pictures come from npm")
def test_the_notebook_goes_from_pictures_to_an_export(
    pytestconfig, small_vae, tmp_path, monkeypatch, capsys
):
    examples = pytestconfig.rootpath / "examples"
    monkeypatch.syspath_prepend(examples)
    monkeypatch.chdir(tmp_path)
    found = {}
    for cell in json.loads((examples / "walkthrough.ipynb").read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), found)
            if "parameters" in cell["metadata"].get("tags", ()):
                assert SHORT.keys() <= found.keys()
                found |= SHORT | {"AUTOENCODER": small_vae}  # the real one would take half a minute
    output = capsys.readouterr().out
    assert "Export to diffusers: yes." in output and "it gives 100.0%" in output
    assert "t2i-dist export walkthrough/tuned" in output
    assert found["muon"].held_out_loss != found["adamw"].held_out_loss
    assert model_file.read(found["tuned"].folder).metadata.spec.shape.sides == (32, 32)
    assert found["image"].size == (32, 32)
    assert "optim.muon_lr" in found["page"].read_text()
    assert [path.suffix for path in found["tables"] if path.is_file()] == [".csv", ".tex"]
    index = json.loads((found["exported"] / "model_index.json").read_bytes())
    assert index["_class_name"] == "PRXPipeline"
