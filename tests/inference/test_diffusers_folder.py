"""The `export` command."""

import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import jobs
import t2i_dist
from t2i_dist.inference import diffusers_folder
from t2i_dist.inference.pipeline import image_seeds
from t2i_dist.runs import model_file
from t2i_dist.seeds import ImageNoise

PROMPT = "A red barn in snow"  # the card's
STOCK = """
import re, sys, torch
sys.modules["t2i_dist"] = None  # so that importing it fails
card = open("export/README.md", encoding="utf-8").read()
code = re.search(r"```python(.*?)```", card, re.S)[1].replace("THIS_FOLDER", "export")
exec(code.replace(").images", "latents=torch.load('noise.pt')).images"))
image.save("theirs.png")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, photo_tars, small_vae):
    from transformers import AutoTokenizer, T5Config, T5EncoderModel

    folder = tmp_path_factory.mktemp("private")
    torch.manual_seed(0)
    config = T5Config(d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    T5EncoderModel(config).save_pretrained(t5 := folder / "t5")
    AutoTokenizer.from_pretrained("google/flan-t5-small").save_pretrained(t5)
    data, options = (
        folder / "<b>|set",
        ["--size", "24x16", "--text", t5, "--autoencoder", small_vae],
    )
    assert jobs.command("prepare", photo_tars, "--out", data, *options) == 0
    settings = ["optim.lr=0.05", "model.patch=2", "model.unshifted_side=4", "checkpoint.every=4"]
    settings += ["sample.steps=4", "sample.guidance=5", "log.samples_every=0"]
    return jobs.train("transformer", data, folder / "run", *settings)


def test_stock_diffusers_draws_our_image_by_the_cards_code(run, tmp_path):
    checkpoint, out = jobs.checkpoints(run)[0], tmp_path / "export"
    options = ["--count", 8, "--metrics", "novelty", "--json", tmp_path / "scores.json"]
    assert jobs.command("evaluate", checkpoint, *options) == 0
    assert jobs.command("export", checkpoint, "--format", "diffusers", "--out", out) == 0
    noise = ImageNoise(image_seeds([PROMPT], 0), torch.device("cpu")).image(3, 8, 12)
    torch.save(noise, tmp_path / "noise.pt")
    jobs.finish(jobs.start([sys.executable, "-c", STOCK], tmp_path, HF_HUB_OFFLINE="1"))

    theirs = np.asarray(Image.open(tmp_path / "theirs.png"), int)
    ours = t2i_dist.load(checkpoint, precision="fp32")
    same, *others = (
        np.abs(theirs - np.asarray(ours.generate(prompt, guidance=guidance)[0])).max()
        for prompt, guidance in [(PROMPT, None), ("a blue card", None), (PROMPT, 1)]
    )
    assert same <= 1 and min(others) > 4

    card = (out / "README.md").read_text()
    novelty = json.loads((tmp_path / "scores.json").read_text())["novelty"]["mean"]
    assert f"| Novelty | {novelty:.2f}" in card
    assert r"The set \<b\>\|set: " in card and "for 4 steps of 10 images, part of the way" in card
    assert not [name for name, content in jobs.snapshot(out).items() if b"private0" in content]


def test_a_failed_export_leaves_nothing_and_overwrites_nothing(run, tmp_path, monkeypatch, capsys):
    (tmp_path / "README.md").write_text("mine")
    assert jobs.command("export", run, "--out", tmp_path) == 1
    assert "is not empty" in capsys.readouterr().err

    def full(folder):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(diffusers_folder, "_forget_paths", full)
    assert jobs.command("export", run, "--out", tmp_path / "new") == 1
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("README.md", "mine")]


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ("dcgan", "no pipeline for the method gan"),
        ("latent-diffusion", "it needs the transformer (train --config transformer) and a T5"),
        ("transformer", "it needs a T5 text encoder (prepare --text google/flan-t5-base) and a"),
    ],
)
def test_other_runs_are_told_how_to_load_their_model(trained, recipe, reason, tmp_path, capsys):
    assert reason in diffusers_folder.obstacle(model_file.read(trained(recipe)).metadata.spec)
    assert jobs.command("export", trained(recipe), "--out", tmp_path / "out") == 1
    error = capsys.readouterr().err
    assert reason in error and f"t2i_dist.load('{trained(recipe)}/model.safetensors')" in error
    assert not list(tmp_path.iterdir())
