import re
from pathlib import Path

import numpy as np

import jobs
import t2i_dist
from t2i_dist.data.prepared import Prepared
from t2i_dist.methods import METHODS


def test_the_manuals_example_learns_each_captions_mean_image(tiny_data, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/adding-a-method.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    exec(blocks["python"], module := {"__name__": __name__})
    monkeypatch.setitem(METHODS, "regression", module["Regression"])
    (recipe := tmp_path / "regression.yaml").write_text(blocks["yaml"])
    settings = [f"data.dir={tiny_data}", f"run.dir={tmp_path / 'run'}", "engine.precision=fp32"]
    assert jobs.command("train", "--config", recipe, *settings) == 0

    train = Prepared(tiny_data).train
    images, labels = train.images(np.arange(len(train)))[..., 0], train.samples["label"]
    means = np.stack([images[labels == label].mean(0) for label in range(3)])
    drawn = np.stack(t2i_dist.load(tmp_path / "run").generate(["0", "1", "2"]))
    assert np.abs(drawn[:, None] - means).mean((2, 3)).argmin(1).tolist() == [0, 1, 2]
