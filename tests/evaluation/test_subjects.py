import numpy as np
from PIL import Image

import jobs
from t2i_dist.data.prepared import Prepared
from t2i_dist.evaluation.subjects import Real


def test_real_images_come_in_the_test_splits_mix_of_classes(tmp_path, monkeypatch):
    monkeypatch.setattr("t2i_dist.data.phrasings.TOTAL", 0)
    counts = {"train/a": 30, "train/b": 30, "train/c": 30, "test/a": 9, "test/b": 1}
    shades = iter(range(256))  # equal pictures would be merged
    for name, count in counts.items():
        (folder := tmp_path / "source" / name).mkdir(parents=True)
        for number in range(count):
            Image.new("L", (8, 8), next(shades)).save(folder / f"{number}.png")
    assert jobs.command("prepare", tmp_path / "source", "--out", tmp_path / "data") == 0
    data = Prepared(tmp_path / "data")
    assert np.bincount(Real(data.test, 20).labels).tolist() == [9, 1]
    assert np.bincount(Real(data.train, 20, 1).labels).tolist() == [18, 2]
