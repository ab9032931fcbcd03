"""`start_from`, on other data, classes and sizes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import jobs
from t2i_dist import UserError, api
from t2i_dist.config import Sampling
from t2i_dist.data.shape import Shape
from t2i_dist.runs import fine_tuning, model_file, recipes
from t2i_dist.runs.model_file import Metadata, ModelFile, ModelSpec
from t2i_dist.text.features import Text
from t2i_dist.training.warm_start import WarmStart

GREY = Shape(16, 16, 1, ("cat", "dog", "eel"), captioned=False)
TEXT = Text.pad(list(np.random.default_rng(0).normal(size=(2, 4, 512)).astype(np.float16)))


def spec_of(recipe, shape, *extra, teacher=None):
    config = recipes.resolve(recipe, [*jobs.TINY[recipe], "data.dir=none", "run.dir=none", *extra])
    method = "latent" if teacher else config.method
    return ModelSpec(
        method=method, model=config.model, shape=shape, sample=Sampling(), teacher=teacher
    )


def stored(spec, seed=1):
    """With weights that are all random: a fresh backbone ends in zeros."""
    method, generator = spec.build(), torch.Generator().manual_seed(seed)
    for weight in method.parameters():
        weight.normal_(0, 0.1, generator=generator)
    metadata = Metadata(recipe="old", spec=spec, step=1, data="", prompts=())
    return ModelFile(metadata, model_file.exported(method, method.state_dict()), {})


@pytest.fixture
def carry(tmp_path):
    def between(source, spec, teacher=None):
        source.save(path := tmp_path / "model.safetensors")
        start = WarmStart(str(path), method := spec.build(), spec, teacher)
        method.load_state_dict(start.weights, strict=False)
        return source.method(), method, start.describe()

    return between


@pytest.mark.parametrize("recipe", ["diffusion", "transformer"])
def test_twice_the_size_in_colour_denoises_an_enlarged_picture_alike(recipe, carry):
    larger = spec_of(recipe, replace(GREY, height=32, width=32, channels=3), "model.patch=4")
    old, new, said = carry(stored(spec_of(recipe, GREY, "model.patch=2")), larger)
    assert "100.0%" in said and "Resampled from 16×16, grey to 32×32, colour" in said

    def enlarged(images):
        return F.interpolate(images, scale_factor=2).expand(-1, 3, -1, -1)

    noisy, time = torch.randn(2, 1, 16, 16), torch.tensor([0.3, 0.8])
    expected = enlarged(old.denoiser(noisy, time, old.condition(TEXT)))
    torch.testing.assert_close(new.denoiser(enlarged(noisy), time, new.condition(TEXT)), expected)


def test_a_spectral_unet_keeps_its_weights_at_another_size_but_not_its_spectrum(carry):
    own = "model.spectral=true", "model.core_width=0"
    larger = spec_of("diffusion", replace(GREY, height=32, width=32), *own, "model.patch=4")
    old, new, said = carry(stored(spec_of("diffusion", GREY, *own)), larger)
    assert "100.0%" in said and new.backbone.spectrum.variance.shape == (32, 32)
    torch.testing.assert_close(*(each.backbone.stem.weight.sum((1, 2)) for each in (old, new)))


def test_classes_follow_their_names(carry):
    other = spec_of("diffusion", replace(GREY, classes=("dog", "fox", "cat")))
    old, new, said = carry(stored(spec_of("diffusion", GREY)), other)
    before, after, fresh = (each.denoiser.reader for each in (old, new, other.build()))
    assert torch.equal(after.classify.weight[[0, 2, 3]], before.classify.weight[[1, 0, 3]])
    assert torch.equal(after.table.weight[:, [0, 2, 3]], before.table.weight[:, [1, 0, 3]])
    assert torch.equal(after.table.weight[:, 1], fresh.table.weight[:, 1])
    assert "New classes: 'fox'." in said and "left behind: 'eel'." in said


@pytest.mark.parametrize(
    ("recipe", "shape", "words"),
    [
        ("diffusion", Shape(16, 12, 1), ["core.enter", "anew: denoiser.reader.pooled.", "table"]),
        ("diffusion", replace(GREY, height=32, width=32), ["anew: denoiser.network.levels.down"]),
        ("dcgan", Shape(32, 32, 3, ("cat",)), ["anew: generator", "left behind: 'dog', 'eel'"]),
        ("autoencoder", Shape(32, 32, 3), ["anew: autoencoder"]),
    ],
)
def test_what_is_not_carried_over_is_named(recipe, shape, words, carry):
    said = carry(stored(spec_of(recipe, GREY)), spec_of(recipe, shape))[2]
    assert [word for word in words if word not in said] == []


def test_the_first_and_last_layers_are_kept_only_for_the_same_autoencoder(carry):
    codec = stored(spec_of("autoencoder", GREY))
    spec = spec_of("transformer", GREY, teacher=codec.metadata.spec)
    source = stored(spec)
    source.weights.update({f"teacher.{name}": each for name, each in codec.weights.items()})
    assert "100.0%" in carry(source, spec, codec)[2]
    anew = "anew: denoiser.network.stem, denoiser.network.head."
    assert anew in carry(source, spec, stored(codec.metadata.spec, seed=2))[2]
    assert anew in carry(source, spec_of("transformer", GREY))[2]


def test_other_networks_are_refused_with_the_settings_that_would_fit(carry):
    source, larger = stored(spec_of("diffusion", GREY)), replace(GREY, height=32, width=32)
    with pytest.raises(UserError, match=r"own model settings: model.width=8\."):
        carry(source, spec_of("diffusion", larger, "model.width=12"))
    with pytest.raises(UserError, match="is a unet, and this is a transformer"):
        carry(source, spec_of("transformer", GREY))


@pytest.fixture(scope="module")
def larger_data(tmp_path_factory, digits):
    images, labels = (array[:40] for array in digits)
    pairs = zip(images, map(str, labels), strict=True)
    return api.prepare(pairs, tmp_path_factory.mktemp("larger") / "set", size=56, test_share=0.3)


def test_only_other_data_changes_the_defaults(trained, tiny_data, larger_data):
    def resolve(data, *words, recipe="diffusion"):
        return recipes.resolve(recipe, [f"data.dir={data}", "run.dir=none", *words])

    start, other = f"start_from={trained('diffusion')}", larger_data.folder
    assert resolve(tiny_data, start).optim == resolve(tiny_data).optim
    tuned, scratch = resolve(other, start), resolve(other)
    assert tuned.optim.lr == pytest.approx(fine_tuning.RATE_SHARE * scratch.optim.lr)
    assert (tuned.model["width"], tuned.model["patch"], tuned.sample.steps) == (8, 4, 2)
    assert tuned.model["time_mean"] > resolve(tiny_data, start).model["time_mean"]
    assert resolve(other, start, "optim.lr=0.5").optim.lr == 0.5
    student = resolve(other, "teacher=any", f"start_from={trained('distill')}", recipe="distill")
    assert student.optim == resolve(other, "teacher=any", recipe="distill").optim


@pytest.mark.parametrize("recipe", ["diffusion", "transformer"])
def test_a_checkpoint_is_fine_tuned_at_twice_the_size_and_resumes_alone(
    recipe, trained, larger_data, tmp_path, capsys
):
    checkpoint, short = jobs.checkpoints(trained(recipe))[1], {"train.batch_size": 4}
    still = {"train.steps": 1, "optim.lr": 1e-12, "optim.muon_lr": 0, "log.samples_every": 0}
    run = api.train(settings=short | still, data=larger_data, out=tmp_path, start_from=checkpoint)
    assert "at its step 4" in capsys.readouterr().out
    name = "denoiser.reader.narrow.weight"
    weights = (model_file.read(each).weights[name] for each in (run.folder, checkpoint))
    torch.testing.assert_close(*weights)
    longer = api.train(settings={"train.steps": 2}, out=run)
    assert longer.config.model == run.config.model and "Resuming" in capsys.readouterr().out
