"""The defaults for real pictures: how they are chosen, and that they train as exactly as any."""

import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import jobs
import on_null_gpu
import plain
import t2i_dist
from t2i_dist import UserError, api
from t2i_dist.cluster import orders
from t2i_dist.cluster import settings as cluster_settings
from t2i_dist.models import perception
from t2i_dist.runs import model_file, presets, recipes
from t2i_dist.runtime import world
from t2i_dist.training import inputs, optimizer, preflight
from t2i_dist.training.trainer import Trainer

RECIPES = {"drawings": "diffusion", "photographs": "diffusion", "dcgan": "dcgan"}
LATE = {
    "drawings": ["model.finishing_share=0.5", "model.blocks=1", "model.weak_every=2"],
    "photographs": [
        *("model.spectral=true", "model.core_width=0", "model.attention=0", "model.norm=true"),
        *("model.self_attention=1", "model.finishing_share=0", "model.weak_every=2"),
        "sample.autoguidance=1",
    ],
    "dcgan": [
        *("model.regression_share=0.4", "model.pixel_weight=1", "model.perceptual_weight=1"),
        *("model.perceived_side=32", "optim.muon_lr=0.01"),
    ],
}


@pytest.fixture
def settings(overrides, tmp_path):
    """A tiny run with a second network, which trains in only some of the steps."""

    def get(kind, name, *extra):
        own = ["preset=pictures", *LATE[kind], *extra]
        return overrides(RECIPES[kind], tmp_path / name, *own, steps=4)

    return get


@pytest.fixture(scope="module")
def cards(once, photo_tars, private_cache):
    def build(folder):
        assert jobs.command("prepare", photo_tars, "--out", folder, "--size", 16) == 0

    return once("cards", build)


def test_the_preset_follows_the_pictures_and_the_users_settings_win(tiny_data, cards):
    def resolve(recipe, data, *extra):
        return recipes.resolve(recipe, [f"data.dir={data}", "run.dir=nowhere", *extra])

    digits, pictures = resolve("diffusion", tiny_data), resolve("diffusion", cards, "model.width=8")
    assert (digits.preset, digits.model["finishing_share"]) == ("digits", 0)
    assert (pictures.preset, pictures.model["width"]) == ("pictures", 8)
    assert pictures.model["finishing_share"] > 0
    assert resolve("dcgan", cards).model["projected"]
    assert not resolve("dcgan", cards, "model.instance_noise=0.1").model["projected"]
    assert resolve("diffusion", cards, "preset=digits").model == digits.model | {"attention": 1}
    assert resolve("paper-dcgan", cards).model == resolve("paper-dcgan", tiny_data).model


@pytest.mark.parametrize("extra", [[], ["preset=pictures"]])
@pytest.mark.parametrize("command", ["train", "dry_run", "submit"])
def test_the_first_run_on_mnist_gets_the_settings_of_later_ones(
    command, extra, tiny_data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inputs, "prepare", lambda _, out, __: shutil.copytree(tiny_data, out))
    extra = [*extra, "train.steps=1", "train.batch_size=4", "log.samples_every=0"]
    if command == "submit":
        order = orders.training("diffusion", extra, [], cluster_settings.resolve("local"), False)
        first = recipes.parse(yaml.safe_load(*order.frozen.values()) | {"run": {"dir": "x"}})
    else:
        first = getattr(api, command)("diffusion", extra).config
    later = recipes.resolve("diffusion", [f"data.dir={tiny_data}", "run.dir=nowhere", *extra])
    assert first.model != recipes.as_written("diffusion").model
    assert (first.model, first.optim, first.sample) == (later.model, later.optim, later.sample)
    assert first.data.model_copy(update={"dir": later.data.dir}) == later.data


def test_photographs_get_the_linear_denoiser_and_drawings_do_not(cards, tmp_path):
    grain = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)
    grainy = api.prepare(((image, "grain") for image in grain), tmp_path / "set")

    def model(data, *extra):
        return recipes.resolve("diffusion", [f"data.dir={data}", "run.dir=nowhere", *extra]).model

    usual, brief = model(grainy.folder), model(grainy.folder, "train.minutes=1")
    assert usual["spectral"] and brief["spectral"] and not model(cards)["spectral"]
    assert not usual["finishing_share"]
    assert brief["width"] < usual["width"] and usual["weak_every"] > brief["weak_every"] == 0


@pytest.mark.parametrize("telling", [True, False])
def test_a_gan_regresses_on_own_captions_that_are_few_or_fix_their_images(
    telling, cards, tmp_path, monkeypatch
):
    """On shared captions it would learn the mean of their images."""
    colours, random = ["red", "green", "blue", "yellow"], np.random.default_rng(0)
    for number in range(40):
        named = colours[number % 4]
        image = Image.new("RGB", (16, 16), named if telling else random.choice(colours))
        image.putpixel(divmod(number, 16), (9, 9, 9))
        image.save(tmp_path / f"{number}.png")
        (tmp_path / f"{number}.txt").write_text(f"a {named} square, {named} all over, no. {number}")
    assert jobs.command("prepare", tmp_path, "--out", tmp_path / "set") == 0

    def regresses(data):
        config = recipes.resolve("dcgan", [f"data.dir={data}", "run.dir=nowhere"])
        return bool(config.model["regression_share"])

    assert regresses(tmp_path / "set") and not regresses(cards)
    monkeypatch.setattr(presets, "FEW_FOR_A_GAN", 0)
    assert regresses(tmp_path / "set") == telling


def test_a_small_set_gets_a_short_run(tiny_data):
    def steps(*extra):
        own = [f"data.dir={tiny_data}", "run.dir=nowhere", *extra]
        return recipes.resolve("diffusion", own).train.steps

    assert steps("train.batch_size=10") == presets.MOST_EPOCHS * 200 // 10
    assert (steps("train.batch_size=1000"), steps("train.steps=5000")) == (
        presets.FEWEST_STEPS,
        5000,
    )


def test_minutes_become_steps_once(tiny_data, tmp_path, capsys):
    words = [w for w in jobs.overrides("diffusion", tiny_data, tmp_path) if "train.steps" not in w]
    with pytest.raises(UserError, match="not both"):
        recipes.resolve("diffusion", [*words, "train.minutes=1", "train.steps=5"])
    assert jobs.command("train", *words, "train.minutes=0.005") == 0
    steps, finished = re.findall(r"(?:comes to|Finished) (\d+) steps", capsys.readouterr().out)
    assert finished == steps
    assert model_file.read(tmp_path).metadata.step == int(steps)
    for again in ([*words, "train.minutes=0.005"], ["--config", tmp_path / "config.yaml"]):
        assert jobs.command("train", *again) == 0
        assert f"already finished its {steps} steps" in capsys.readouterr().out


@pytest.mark.parametrize(("kind", "stage"), [("drawings", 3), ("photographs", 3), ("dcgan", 1)])
def test_updates_equal_plain_pytorchs(kind, stage, settings, monkeypatch):
    # At first, real and fake cancel in the gradient of a hinge loss's bias. With the usual epsilon,
    # Adam would follow the sign of a rounding error there.
    for module in (plain, optimizer):
        monkeypatch.setattr(module, "EPSILON", 1e-4)
    with world.join() as ranks:
        # Among nearly equal fakes, the spacing term magnifies rounding a thousandfold in two steps.
        steady = ["model.spacing_weight=0"] * (kind == "dcgan")
        changes = settings(kind, "run", f"engine.zero_stage={stage}", *steady)
        assert plain.largest_gap(RECIPES[kind], changes, ranks) < 1e-2


@pytest.mark.parametrize(
    ("kind", "network", "updates"),
    [("drawings", "discriminator", 2), ("photographs", "weak", 2), ("dcgan", "discriminator", 3)],
)
def test_a_run_resumes_exactly_on_either_side_of_its_second_networks_start(
    kind, network, updates, settings, stop_at, tmp_path, monkeypatch
):
    def train(name):
        return jobs.command("train", "--config", RECIPES[kind], *settings(kind, name))

    assert train("whole") == 0
    monkeypatch.setattr(presets, "FEWEST_STEPS", 1)  # so that this one also times its steps
    for step in (1, 3):
        with stop_at(step):
            assert train("run") != 0
    assert train("run") == 0
    jobs.assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert jobs.state(tmp_path / "run")[f"updates/{network}"] == updates

    monkeypatch.delattr(perception, "load")
    assert t2i_dist.load(tmp_path / "run").generate("1")[0].size == (28, 28)
    assert (tmp_path / "run/model.safetensors").stat().st_size < 2e6  # the ResNet has 11 MB


def test_the_finishing_step_is_the_same_on_two_ranks_and_can_teach(settings, overrides, tmp_path):
    assert jobs.command("train", *settings("drawings", "one")) == 0
    jobs.finish(jobs.start([*jobs.launcher("t2i_dist.train", 2), *settings("drawings", "two")]))
    one, two = (model_file.read(tmp_path / name).weights for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=0, atol=1e-3)
    assert one["denoiser.mark.vector"].abs().min() > 0
    for recipe in ("distill", "guide"):
        words = overrides(recipe, tmp_path / recipe, f"teacher={tmp_path / 'one'}", steps=1)
        assert jobs.command("train", "--config", recipe, *words) == 0
        assert np.ptp(t2i_dist.load(tmp_path / recipe).generate("1")[0]) > 0


def test_the_weak_network_guides_and_follows_its_model_to_another_size(
    settings, cards, trained, tmp_path, capsys
):
    assert jobs.command("train", *settings("photographs", "run")) == 0
    pipeline = t2i_dist.load(tmp_path / "run")
    usual, same, plainer = (pipeline.generate("1", autoguidance=w) for w in (None, 1, 0))
    assert usual == same != plainer
    with pytest.raises(UserError, match="no setting `autoguidance`"):
        t2i_dist.load(trained("diffusion")).generate("1", autoguidance=1)
    words = [f"start_from={tmp_path / 'run'}", f"data.dir={cards}", "train.steps=2"]
    assert jobs.command("train", *words, f"run.dir={tmp_path / 'tuned'}") == 0
    assert re.search(r"Resampled .*weak\.network", capsys.readouterr().out)


def test_both_stages_are_replayed_as_graphs(null_gpu, settings, tmp_path):
    cases = {k: ("whole_life", RECIPES[k], settings(k, k, "engine.graph=true")) for k in LATE}
    _, output = on_null_gpu.run(null_gpu, cases, tmp_path)
    assert (output.count("as a CUDA graph"), output.count("failed")) == (6, 0)


@pytest.mark.parametrize("kind", LATE)
def test_no_loss_breaks_the_compilers_graph(kind, settings, monkeypatch):
    whole = partial(torch.compile, backend="eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", whole)
    torch.compiler.reset()
    config = recipes.resolve(RECIPES[kind], settings(kind, "run", "engine.compile=true"))
    with world.join() as ranks:
        assert Trainer(config, preflight.check(config, 1), None, ranks).speed_up() is None
