"""Text encoders and autoencoders from the hub, or from a folder."""

import importlib.util
import json
import shutil

import numpy as np
import pytest
import torch

import jobs
import t2i_dist
from t2i_dist import UserError
from t2i_dist.data.batch import to_signed
from t2i_dist.data.latents import Latents
from t2i_dist.data.prepared import Prepared
from t2i_dist.runtime import hub, weights
from t2i_dist.text import encoders
from t2i_dist.text.clip import Clip

T5, VAE = "google/flan-t5-small", "stabilityai/sd-vae-ft-mse"
CAPTIONS = ["", "A red card", "a blue card with a mark in its corner"]
CPU = torch.device("cpu")


def features(encoder):
    return encoder.features([encoder.tokenize(caption)[0] for caption in CAPTIONS])


def test_t5_features_are_those_of_transformers_on_a_padded_batch():
    from transformers import AutoTokenizer, T5EncoderModel

    encoder = encoders.by_name(T5)(CPU)
    batch = AutoTokenizer.from_pretrained(T5)(
        [c.lower() for c in CAPTIONS], padding=True, return_tensors="pt"
    )
    states = T5EncoderModel.from_pretrained(T5, use_safetensors=True)(**batch).last_hidden_state
    for ours, theirs, mask in zip(features(encoder), states, batch.attention_mask, strict=True):
        np.testing.assert_allclose(ours[1:], theirs[mask > 0].detach(), atol=1e-3)
    assert [len(encoder.tokenize("word " * n)[0]) for n in (300, 600)] == [301, 512]
    assert encoder.tokenize("word " * 600)[1]


def test_an_open_clip_tower_by_name_equals_the_built_in_clip():
    named = encoders.by_name(weights.CLIP.repository)(CPU)
    for ours, theirs in zip(features(named), features(Clip(CPU)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-2, rtol=2e-3)


@pytest.mark.parametrize(
    ("option", "model", "message"),
    [
        ("--text", VAE, "neither an open_clip model nor a T5"),
        ("--text", "t5", "There is no text encoder t5"),
        ("--autoencoder", T5, "neither a diffusers AutoencoderKL nor a run"),
        ("--autoencoder", "no such/place/at all", "neither a folder nor a name"),
    ],
)
def test_a_wrong_model_is_refused_before_any_work(
    option, model, message, photo_tars, tmp_path, capsys
):
    assert jobs.command("prepare", photo_tars, "--out", tmp_path / "out", option, model) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", [["--text", T5], ["--autoencoder", VAE]])
def test_without_the_extra_the_command_names_it(words, photo_tars, tmp_path, monkeypatch, capsys):
    find = importlib.util.find_spec
    absent = ("diffusers", "transformers")
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n in absent else find(n))
    assert jobs.command("prepare", photo_tars, "--out", tmp_path / "out", *words) == 1
    assert 'pip install ".[pretrained]"' in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_folders_autoencoder_serves_every_run_and_leaves_no_path(
    small_vae, bucket_data, photo_tars, tmp_path, monkeypatch, capsys
):
    data = shutil.copytree(bucket_data, tmp_path / "data", symlinks=True)
    words = ["--size", 32, "--fit", "buckets", "--in-place", "--test-share", 0.2]
    assert (
        jobs.command("prepare", photo_tars, "--out", data, *words, "--autoencoder", small_vae) == 0
    )
    assert "latents of 16×16×3" in capsys.readouterr().out
    monkeypatch.delattr(Latents, "_write")
    whole = jobs.train("transformer", data, tmp_path / "whole", "optim.decay=0", steps=4)
    run = jobs.train("transformer", data, tmp_path / "run", "optim.decay=0", steps=2)
    jobs.train("transformer", data.rename(tmp_path / "moved"), run, "optim.decay=0", steps=4)
    jobs.assert_same_run(run, whole)
    assert b"private" not in (run / "model.safetensors").read_bytes()
    assert t2i_dist.load(run).generate("", size=(37, 18))[0].size == (37, 18)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(UserError, match="t2i-dist fetch FOLDER"):
        hub.folder(hub.identify(str(small_vae)), "")
    hub.identify.cache_clear()
    assert jobs.command("fetch", small_vae) == 0
    assert hub.folder(hub.identify(str(small_vae)), "") == small_vae


def test_a_run_of_ours_can_be_the_sets_autoencoder(
    trained, tiny_source, tiny_data, small_vae, tmp_path, capsys
):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    words = ["prepare", tiny_source, "--out", data, "--autoencoder"]
    assert jobs.command(*words, trained("autoencoder")) == 0
    run = jobs.train("latent-diffusion", data, tmp_path / "run", "checkpoint.every=2")
    jobs.assert_same_run(run, trained("latent-diffusion"))
    assert jobs.command(*words, small_vae) == jobs.command(*words, trained("dcgan")) == 1
    errors = capsys.readouterr().err
    assert "already has another autoencoder" in errors
    assert "is a run of dcgan" in errors


def test_the_real_vae_gives_diffusers_latents_and_its_limit_is_scored(
    photo_tars, tmp_path, monkeypatch, capsys
):
    from diffusers import AutoencoderKL

    data, options = tmp_path / "data", ["--size", 16, "--text", T5, "--autoencoder", VAE]
    assert jobs.command("prepare", photo_tars, "--out", data, *options) == 0
    [latents] = data.glob("latents-*.bin")
    first = np.frombuffer(latents.read_bytes(), "<f2", 16).reshape(2, 2, 4)
    image = to_signed(torch.from_numpy(Prepared(data).train.images(np.arange(1))))
    expected = AutoencoderKL.from_pretrained(VAE).encode(image).latent_dist.mean[0].permute(1, 2, 0)
    assert np.linalg.norm(first - expected.detach().numpy()) < 0.05 * np.linalg.norm(first)

    monkeypatch.setattr("t2i_dist.evaluation.networks.TimmInception.side", 75)
    monkeypatch.setattr("t2i_dist.training.validation.HELD_OUT_BATCH", 2)
    monkeypatch.setattr("t2i_dist.training.setup.CALIBRATION_PIXELS", 1)
    run = jobs.train("transformer", data, tmp_path / "run", "log.samples_every=0", steps=2)
    scores = tmp_path / "scores.json"
    assert jobs.command("evaluate", run, "--count", 4, "--metrics", "fid", "--json", scores) == 0
    assert "The autoencoder's limit" in capsys.readouterr().out
    fid = json.loads(scores.read_text())["fid"]
    assert fid["autoencoder"] not in (fid["real"], fid["mean"])


def test_a_download_survives_an_endless_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10**10)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert hub.configs(T5)["config.json"]["model_type"] == "t5"
