"""The contracts of docs/architecture.md, tried with that page's own examples."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jobs
import t2i_dist
from t2i_dist import UserError
from t2i_dist.data.latents import Latents
from t2i_dist.models.backbones import BACKBONES
from t2i_dist.runs import model_file
from t2i_dist.text.encoders import ENCODERS

COLOURS = {"red": (200, 30, 30), "blue": (30, 30, 200)}


@pytest.fixture
def parts(monkeypatch):
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    module = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, module)
    monkeypatch.setitem(BACKBONES, "mlp", module["Mlp"])
    monkeypatch.setitem(ENCODERS, "bytes", module["Bytes"])


@pytest.fixture
def wide(parts, tmp_path):
    """Flat pictures of 20×12, in two colours, with text features of another width."""
    (source := tmp_path / "source").mkdir()
    for name, (red, green, blue) in COLOURS.items():
        for number in range(60):
            Image.new("RGB", (40, 24), (red, green + number, blue)).save(
                source / f"{name}{number}.png"
            )
            (source / f"{name}{number}.txt").write_text(name)
    options = ["--out", tmp_path / "wide", "--size", "20x12", "--text", "bytes"]
    assert jobs.command("prepare", source, *options) == 0
    return tmp_path / "wide"


def train(data, run, *extra):
    settings = ["train.batch_size=16", "engine.precision=fp32", "optim.decay=0", *extra]
    return jobs.command("train", f"data.dir={data}", f"run.dir={run}", *settings)


def test_a_new_backbone_and_encoder_train_resume_and_sample_on_a_wide_set(wide, tmp_path):
    own = ["model.backbone=mlp", "model.hidden=32", "optim.warmup=5"]
    assert train(wide, tmp_path / "whole", *own, "train.steps=200") == 0
    assert train(wide, tmp_path / "run", *own, "train.steps=100") == 0
    assert train(wide, tmp_path / "run", *own, "train.steps=200") == 0
    jobs.assert_same_run(tmp_path / "run", tmp_path / "whole")
    state = jobs.state(tmp_path / "run")
    assert "variance/denoiser.network.layers.0.weight" in state
    assert "variance/denoiser.network.layers.2.weight" not in state  # it is Muon's

    red, blue, new = t2i_dist.load(tmp_path / "run").generate(["red", "blue", "never seen"])
    assert (red.size, new.size) == ((20, 12), (20, 12))
    assert [np.mean(image, (0, 1)).argmax() for image in (red, blue)] == [0, 2]

    student = ["--config", "distill", f"teacher={tmp_path / 'run'}", "train.steps=2"]
    assert train(wide, tmp_path / "student", *student) == 0
    assert t2i_dist.load(tmp_path / "student").generate("red")[0].size == (20, 12)


@pytest.mark.parametrize("recipe", ["diffusion", "dcgan", "paper-dcgan"])
def test_the_shipped_networks_take_that_set_and_are_scored_on_it(recipe, wide, tmp_path):
    run = jobs.train(recipe, wide, tmp_path / "run", steps=2)
    assert t2i_dist.load(run).generate("red")[0].size == (20, 12)
    assert jobs.command("evaluate", run, "--count", 2, "--metrics", "novelty") == 0


def test_another_text_encoder_is_refused_by_name(wide, trained, tmp_path, capsys, monkeypatch):
    other = trained("diffusion")
    for words in (["--config", "distill", f"teacher={other}"], [f"start_from={other}"]):
        assert train(wide, tmp_path / "refused", *words) == 1
        assert re.search("encoder ViT-B-32.* uses bytes-v1", capsys.readouterr().err)
    run = jobs.train("dcgan", wide, tmp_path / "run", steps=1)
    assert model_file.read(run).metadata.spec.shape.text.name == "bytes-v1"
    monkeypatch.delitem(ENCODERS, "bytes")
    with pytest.raises(UserError, match="no text encoder bytes-v1"):
        t2i_dist.load(run).generate("a prompt that no cache holds")


def test_an_unknown_backbone_is_named(capsys):
    assert jobs.command("train", "model.backbone=u-net") == 1
    assert "There is no backbone u-net. Did you mean unet?" in capsys.readouterr().err


def test_a_codec_serves_another_set_whose_latents_are_made_once_and_checked(
    trained, tiny_source, parts, tmp_path, monkeypatch, capsys
):
    data, teacher = tmp_path / "data", f"teacher={trained('autoencoder')}"
    assert (
        jobs.command("prepare", tiny_source, "--out", data, "--size", "40x18", "--text", "bytes")
        == 0
    )
    first = jobs.train("latent-diffusion", data, tmp_path / "first", teacher, steps=2)
    assert t2i_dist.load(first).generate("1")[0].size == (40, 18)

    monkeypatch.delattr(Latents, "_write")
    second = jobs.train("latent-diffusion", data, tmp_path / "second", teacher, steps=2)
    jobs.assert_same_run(second, first)

    [latents] = data.glob("latents-*.bin")
    latents.write_bytes(bytes(latents.stat().st_size))
    for stream in ("true", "false"):
        run = shutil.copytree(first, tmp_path / stream)
        words = jobs.train_arguments(
            "latent-diffusion", data, run, teacher, f"data.stream={stream}"
        )
        assert jobs.command("train", *words) == 1
        assert f"{latents} is damaged. Delete it" in capsys.readouterr().err
