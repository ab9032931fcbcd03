import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jobs
from t2i_dist import UserError
from t2i_dist.runs import recipes
from t2i_dist.training import run_folder

SHIPPED = sorted(path.stem for path in recipes.RECIPES.glob("*.yaml"))


@pytest.mark.parametrize("name", SHIPPED)
def test_a_recipes_saved_config_gives_it_back(name, tmp_path):
    taught = name.startswith(("latent", "distill", "guide"))
    config = recipes.resolve(name, ["teacher=somewhere"] * taught)
    assert config.run.dir == f"runs/{name}"
    (tmp_path / "config.yaml").write_text(run_folder.to_yaml(config))
    assert recipes.resolve(str(tmp_path / "config.yaml")) == config


@pytest.mark.parametrize(
    "text", ["007", "no", "12:30", "${oc.env:HOME}", "${", "a=b", "[x]", "null"]
)
def test_text_stays_text(text):
    assert recipes.resolve("dcgan", [f"run.dir={text}"]).run.dir == text


def test_overrides_take_their_fields_type():
    changes = [
        "optim.lr=3e-4",
        "optim.betas=[0.5, 0.9]",
        "engine.zero_stage=2",
        "engine.compile=false",
    ]
    config = recipes.resolve("paper-diffusion", [*changes, "model.widths=8,16"])
    assert (config.optim.lr, config.optim.betas) == (3e-4, (0.5, 0.9))
    assert (config.engine.zero_stage, config.engine.compile) == (2, False)
    assert config.model["widths"] == [8, 16]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "no setting train.step. Did you mean train.steps?"),
        ("trian.steps=5", "no setting trian.steps. Did you mean train.steps?"),
        ("batch_size=5", "Did you mean train.batch_size?"),
        ("model.widht=8", "Did you mean model.width?"),
        ("train.steps=many", "train.steps=many is not valid: it must be a valid integer"),
        ("train.steps=0", "greater than or equal to 1"),
        ("train.steps=1.5", "valid integer"),
        ("engine.zero_stage=4", "it must be 'auto', or it must be less than or equal to 3"),
        ("engine.precision=fp16", "'auto', 'bf16' or 'fp32'"),
        ("optim.lr=nan", "finite"),
        ("optim.betas=0.9", "optim.betas"),
        ("train=5", "train=5 is not valid"),
        ("train.steps", "key=value"),
        ("method=flwo", "Did you mean flow?"),
        ("teacher=runs/x", "takes no teacher"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError) as error:
        recipes.resolve("diffusion", [override])
    assert message in str(error.value)
    assert len(str(error.value).splitlines()) == 1


def test_a_file_builds_on_a_recipe(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes(
        b"\xef\xbb\xbfbase: paper-dcgan-noisy\r\ntrain:\r\n  steps: 9\r\noptim.lr: 1e-3\r\n"
    )
    config = recipes.resolve(str(path))
    assert (config.run.dir, config.train.steps, config.optim.lr) == ("runs/mine", 9, 1e-3)
    assert (config.model["instance_noise"], config.model["width"]) == (0.1, 64)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: mine.yaml", "its own base"),
        ("base: difusion", "Did you mean diffusion?"),
        ("train: [", "not valid YAML"),
        ("base: DCGAN", "Did you mean dcgan?"),
        ("", "must hold settings"),
        ("5", "must hold settings"),
        ("base: !!int ", "not valid YAML"),
        ('recipe: "\\0"', "is not valid"),
        ("true", "must hold settings"),
        pytest.param("a: " + "[" * 900 + "]" * 900, "nest", id="deep"),
        pytest.param("a." * 400 + "a: 1", "no setting a.a", id="long key"),
        pytest.param("# " * 40_000, "limit is 65,536 bytes", id="large"),
        ("- a list", "must hold settings"),
        ("run: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("method: gan", "train is missing"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        recipes.resolve(str(tmp_path / "mine.yaml"))


PIECES = [
    *("base", "method", "model", "train", "steps", "run", "dir", "recipe", "origin", "backbone"),
    *(
        ": ",
        ":",
        ".",
        "\n",
        "\n  ",
        "- ",
        "[",
        "]",
        "{",
        "}",
        ", ",
        "? ",
        "&a ",
        "*a",
        "<<: ",
        "---",
    ),
    *("5", "-1", "1e999", "null", "true", "2001-02-30", "dcgan", "flow", "${", "???", "'", "\0"),
    *("!!binary ", "!!set ", "!!int ", "!!timestamp ", '"\\0"', '"\\ud800"', "x" * 300),
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_file_gives_a_config_or_one_message(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    path.write_text(text)
    with suppress(UserError):
        assert recipes.resolve(str(path)).train.steps >= 1


def test_a_run_keeps_its_settings_when_the_shipped_defaults_change(
    trained, overrides, tmp_path, monkeypatch, capsys
):
    run = shutil.copytree(trained("diffusion"), tmp_path / "run")
    shipped = shutil.copytree(recipes.RECIPES, tmp_path / "configs")
    recipe = (shipped / "diffusion.yaml").read_text()
    (shipped / "diffusion.yaml").write_text(recipe.replace("clip:", "weight_decay: 0.5\n  clip:"))
    monkeypatch.setattr(recipes, "RECIPES", shipped)
    assert recipes.resolve("diffusion", [f"run.dir={tmp_path / 'new'}"]).optim.weight_decay == 0.5

    assert jobs.command("train", f"run.dir={run}", "train.steps=7") == 0
    assert "Resuming from step 6" in capsys.readouterr().out
    assert recipes.resolve(str(run / "config.yaml")).optim.weight_decay == 0

    (own := tmp_path / "own.yaml").write_text("optim.weight_decay: 0.5")
    for words in (["optim.weight_decay=0.5"], ["--config", own]):
        assert jobs.command("train", *words, *overrides("diffusion", run, steps=8)) == 1
        assert "optim.weight_decay was 0.0, and is now 0.5" in capsys.readouterr().err
    words = ["--config", "diffusion-64", *overrides("diffusion", run, steps=8)]
    assert jobs.command("train", *words) == 1
    assert "belongs to another run" in capsys.readouterr().err
