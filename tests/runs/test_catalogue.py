"""The `recipes` command."""

import re

import jobs
from t2i_dist.config import Config, Section, flatten
from t2i_dist.runs import catalogue, recipes
from t2i_dist.runs.meanings import meanings


class Plain(Section):
    beside: str = "# not a comment"  # at the end
    # on two lines
    # above
    above: int = 0
    bare: int = 0


class Derived(Plain):
    beside: str = "another default"
    below: int = 0
    """A string
    below."""


def test_a_meaning_is_found_wherever_it_is_written():
    assert meanings(Derived) == {
        "beside": "at the end",
        "above": "on two lines above",
        "bare": "",
        "below": "A string below.",
    }
    assert [key for key, text in meanings(Config).items() if not text] == []


def test_every_recipe_is_listed_with_its_size_and_hardware(capsys):
    assert jobs.command("recipes") == 0
    output = capsys.readouterr().out
    for name in recipes.shipped_in(recipes.RECIPES):
        assert re.search(rf"^{name} +[\d.]+ M .*[CG]PU.*  \S", output, re.MULTILINE)
    assert catalogue.SIZINGS.keys() == recipes.shipped_in(recipes.RECIPES).keys()
    assert re.search(r"transformer-256 +5\d\d\.\d M", output)


def test_the_values_that_a_recipe_shows_can_be_typed_back(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("paper-diffusion", "distill"):
        assert jobs.command("recipes", name) == 0
        shown = dict(re.findall(r"^([a-z_.]+)  +(\S+)", capsys.readouterr().out, re.MULTILINE))
        config = recipes.as_written(name)
        assert shown.keys() == flatten(config.model_dump()).keys()
        words = [f"{key}={value}" for key, value in shown.items() if value != "-"]
        typed = recipes.resolve(name, words + ["teacher=any"] * (name == "distill"))
        assert typed.model_copy(update={"teacher": None}) == config
    assert jobs.command("recipes", "difusion") == 1
    assert "Did you mean diffusion?" in capsys.readouterr().err
