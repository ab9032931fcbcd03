"""The recipes as shipped, at their full widths. Minutes on two cores."""

import pytest

import jobs
from t2i_dist.runs import model_file, recipes

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("recipe", sorted(path.stem for path in recipes.RECIPES.glob("*.yaml")))
def test_every_recipe_trains_under_torchrun(recipe, tiny_data, trained, tmp_path):
    settings = [
        f"data.dir={tiny_data}",
        f"run.dir={tmp_path}",
        "train.steps=2",
        "train.batch_size=8",
    ]
    settings += [f"teacher={trained(jobs.TEACHERS[recipe])}"] if recipe in jobs.TEACHERS else []
    settings += ["log.samples_every=0", *["model.pool=64"] * (recipe == "guide")]
    settings += ["model.depth=2"] * (recipe == "transformer-256")  # or it needs 20 GB
    jobs.finish(jobs.start([*jobs.launcher("t2i_dist.train", 2), "--config", recipe, *settings]))
    assert model_file.read(tmp_path).metadata.step == 2


def test_eight_ranks_equal_one(trained, overrides, tmp_path):
    jobs.finish(
        jobs.start([*jobs.launcher("t2i_dist.train", 8), *overrides("diffusion", tmp_path)])
    )
    jobs.assert_same_run(tmp_path, trained("diffusion"), tolerance=1e-4)
