"""img2img, and walks between prompts and seeds."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import jobs
import t2i_dist
from t2i_dist import UserError
from t2i_dist.config import Sampling
from t2i_dist.data.shape import Shape
from t2i_dist.inference.pipeline import Pipeline
from t2i_dist.inference.walks import BlendedNoise
from t2i_dist.methods.base import Source
from t2i_dist.methods.flow import Flow
from t2i_dist.runs import model_file
from t2i_dist.seeds import ImageNoise
from t2i_dist.text.features import Text

CPU = torch.device("cpu")


def gap(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int))


@pytest.fixture
def seven(digits):
    return Image.fromarray(digits[0][0])


@pytest.mark.parametrize("recipe", ["diffusion", "transformer", "guide", "latent-diffusion"])
def test_strength_leads_from_the_picture_to_a_plain_sample(trained, recipe, seven):
    pipeline = t2i_dist.load(trained(recipe), precision="fp32")
    kept, some, more, new = (
        pipeline.generate("1", image=seven, strength=strength)[0] for strength in (0, 0.2, 0.6, 1)
    )
    expected = np.asarray(seven)
    if recipe == "latent-diffusion":  # by the autoencoder's own run, and not by the model's copy
        codec = model_file.read(trained("autoencoder")).method().codec
        latents = codec.encode(torch.tensor(expected)[None, None] / 127.5 - 1)
        expected = ((codec.decode(latents, (28, 28))[0, 0] + 1) * 127.5).round().clamp(0, 255)
    assert gap(kept, expected).max() <= 1
    assert gap(new, pipeline.generate("1")[0]).max() <= 1
    assert gap(some, kept).mean() > 0 and gap(some, more).any() and gap(more, new).any()


@pytest.mark.parametrize("solver", ["adams", "euler"])
@pytest.mark.parametrize("strength", [0.3, 0.8])
def test_a_variation_follows_the_exact_path_from_its_noise_level(solver, strength):
    """For data from N(0, 1), the flow keeps x(t) / sqrt((1 - t)² + t²) constant."""
    settings = Flow.parse_settings({"width": 8, "unshifted_side": 4})
    flow, picture = Flow(settings, Shape(8, 8, 1), None), torch.full((1, 1, 8, 8), 0.5)
    text = Text(torch.zeros(1, 3, 512), torch.ones(1, 2, dtype=torch.bool))
    x = flow.solve(
        lambda x, t: (1 - t) * x / ((1 - t) ** 2 + t**2),
        *(text, ImageNoise([0], CPU), Sampling(steps=400, solver=solver)),
        Source(picture, strength),
    )
    time = 2 * strength / (1 + strength)  # shifted by 8 / 4
    start = (1 - time) * picture + time * ImageNoise([0], CPU).image(1, 8, 8)
    torch.testing.assert_close(x, start / ((1 - time) ** 2 + time**2) ** 0.5, atol=0.03, rtol=0)


def test_any_picture_is_brought_to_the_models_size(trained, tmp_path):
    pipeline = t2i_dist.load(trained("transformer"), precision="fp32")
    photo = Image.new("RGB", (90, 30), "white")
    photo.paste((255, 0, 0), (20, 0, 70, 30))
    photo.save(path := tmp_path / "photo.png")
    for image in (photo, photo.convert("CMYK"), photo.convert("P"), path, str(path)):
        assert gap(pipeline.generate("1", image=image, strength=0)[0], 76).max() <= 1
    assert gap(pipeline.generate("1", image=Image.new("LA", (5, 9)), strength=0)[0], 255).max() == 0
    assert pipeline.generate("1", image=path, size=(48, 16))[0].size == (48, 16)


def test_an_earlier_latent_model_file_samples_and_says_why_it_cannot_vary(trained, seven):
    model = model_file.read(trained("latent-diffusion"))
    weights = {name: tensor for name, tensor in model.weights.items() if ".encoder." not in name}
    earlier = Pipeline(replace(model, weights=weights), CPU)
    assert earlier.generate("1") == Pipeline(model, CPU).generate("1")
    with pytest.raises(UserError, match="lacks its autoencoder's encoder"):
        earlier.generate("1", image=seven)


@pytest.mark.parametrize("recipe", ["diffusion", "dcgan", "distill", "paper-diffusion"])
def test_a_walk_joins_two_plain_samples(trained, recipe):
    pipeline, long = t2i_dist.load(trained(recipe), precision="fp32"), "a rather long way to ask"
    pipeline.batch_size = 2
    frames = pipeline.walk("1", long, seed=3, to_seed=4, frames=5)
    assert gap(frames[0], pipeline.generate("1", 3)[0]).max() <= 1
    assert gap(frames[-1], pipeline.generate(long, 4)[0]).max() <= 1
    assert len({frame.tobytes() for frame in frames}) == 5
    for still in (pipeline.walk("1", "1", seed=3), pipeline.walk("1", seed=3, to_seed=3)):
        assert gap(still, frames[0]).max() <= 1


def test_blended_noise_keeps_its_variance():
    noise = BlendedNoise([1] * 3, [2] * 3, [0, 0.25, 0.5], CPU).normal(20_000)
    assert noise.std(1).tolist() == pytest.approx([1] * 3, abs=0.02)
    assert noise.corrcoef()[0].tolist() == pytest.approx([1, 0.924, 0.707], abs=0.02)


def test_sample_writes_strips_of_variations(trained, seven, tmp_path):
    seven.save(path := tmp_path / "seven.png")
    run, out = trained("diffusion"), tmp_path / "out"
    words = ["-p", "1", "--to-prompt", "2", "--frames", 4, "--count", 2, "--image", path]
    assert jobs.command("sample", run, *words, "--strength", 0.5, "--out", out) == 0
    rows = [json.loads(line) for line in (out / "metadata.jsonl").read_text().splitlines()]
    assert [row["text"] for row in rows] == ["1", "1", "2", "2"] * 2
    written = [Image.open(out / row["file_name"]) for row in rows]
    expected = t2i_dist.load(run).walk("1", "2", frames=4, image=path, strength=0.5)
    assert gap(written[:4], expected).mean() < 1 < gap(written[4:], expected).mean()


@pytest.mark.parametrize(
    ("recipe", "words", "message"),
    [
        ("dcgan", ["--image", "good.png"], "A dcgan model cannot vary a picture"),
        ("diffusion", ["--image", "good.png", "--strength", "1.5"], "from 0 to 1"),
        ("diffusion", ["--image", "good.png", "--strength", "nan"], "from 0 to 1"),
        ("diffusion", ["--strength", "0.5"], "Give the image too"),
        ("diffusion", ["--image", "absent.png"], "absent.png is not a file"),
        ("diffusion", ["--image", "cut.png"], "cut.png cannot be varied: image is incomplete"),
        ("diffusion", ["--frames", "4"], "A walk needs an end"),
        ("diffusion", ["--to-seed", "1", "--frames", "1"], "2 frames or more"),
    ],
)
def test_a_bad_request_writes_nothing(
    trained, seven, recipe, words, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    seven.save("good.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:80])
    assert jobs.command("sample", trained(recipe), "-p", "1", *words, "--out", "out") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
