"""The quality bar on pictures that are not digits, and the count of copies that ends a run."""

import re

import numpy as np
import pytest
import scipy.ndimage
import torch
from PIL import Image, ImageDraw

import jobs
from t2i_dist.data.prepared import Prepared
from t2i_dist.evaluation import evaluator, verdict
from t2i_dist.runs import recipes
from t2i_dist.runtime.world import World
from t2i_dist.training import memorising

COLOURS = ("red", "green", "blue", "yellow", "purple")
COUNT = 100


def paint(first):
    """Random rings on speckled ground, whose colour is the caption."""
    images, captions = [], []
    for number in range(first, first + COUNT):
        chance, colour = np.random.default_rng(number), COLOURS[number % len(COLOURS)]
        image = Image.new("RGB", (32, 32), colour)
        for _ in range(3):
            box = np.sort(chance.integers(0, 32, (2, 2)), 0).ravel().tolist()
            ImageDraw.Draw(image).ellipse(box, outline=tuple(chance.integers(0, 256, 3).tolist()))
        images.append((np.array(image) + chance.normal(0, 12, (32, 32, 3))).clip(0, 255))
        captions.append(f"rings on {colour}")
    return np.array(images, np.uint8), captions


@pytest.fixture(scope="module")
def rings(tmp_path_factory, private_cache):
    root = tmp_path_factory.mktemp("rings")
    for split, first in [("train", 0), ("test", COUNT)]:
        (folder := root / "source" / split).mkdir(parents=True)
        for number, (image, caption) in enumerate(zip(*paint(first), strict=True)):
            Image.fromarray(image).save(folder / f"{number}.png")
            (folder / f"{number}.txt").write_text(caption)
    assert jobs.command("prepare", root / "source", "--out", root / "rings") == 0
    return Prepared(root / "rings")


class Given:
    batch_size, captioned, count, labels = 128, True, COUNT, np.full(COUNT, -1)

    def __init__(self, images, texts):
        self.images, self.texts = images, texts

    def pixels(self, rows):
        return torch.from_numpy(self.images[rows])

    def captions(self, rows):
        return [self.texts[row] for row in rows]


def score(data, images, captions, metrics):
    options = evaluator.Options(metrics)
    return evaluator.evaluate(Given(images, captions), data, options, World(torch.device("cpu")))


def test_the_bar_fails_blur_collapse_copying_and_an_ignored_caption(rings, small_inception):
    def missed(images, captions):
        scores = score(rings, images, captions, ["match", "novelty", "kid", "recall"])
        return verdict.judge(scores)["missed"]

    images, captions = paint(2 * COUNT)
    assert missed(images, captions) == []
    assert "kid" in missed(scipy.ndimage.gaussian_filter(images, (0, 2, 2, 0)), captions)
    assert "recall" in missed(images[np.arange(COUNT) % len(COLOURS)], captions)
    assert missed(paint(0)[0] ^ 1, captions) == ["copies"]
    assert missed(images, sorted(captions)) == ["match"]


def test_match_counts_only_the_captions_of_test_images(rings):
    images, captions = paint(COUNT)
    captions[:20] = ["something else"] * 10 + captions[11:21]
    match = score(rings, images, captions, ["match"])["match"]
    assert (match["images"], match["mean"], match["chance"]) == pytest.approx((90, 80 / 90, 0.2))


@pytest.mark.parametrize(("accuracy", "missed"), [(0.62, []), (0.3, ["accuracy"])])
def test_photographs_with_labels_are_judged_by_inception(accuracy, missed):
    counts = {"images": 1000, "real_images": 1000, "test_images": 1000}
    values = dict.fromkeys(verdict.BAR, (0, 1)) | {"accuracy": (accuracy, 0.95)}
    scores = {name: {"mean": own, "real": real, **counts} for name, (own, real) in values.items()}
    scores["accuracy"] |= {"test": 0.82, "chance": 0.1}
    assert verdict.judge(scores)["passed"] is None
    for name, own, real in [("kid", 0.01, 0), ("recall", 0.35, 0.73), ("copies", 0, 0)]:
        scores[name] = {"mean": own, "real": real, **counts}
    assert verdict.judge(scores)["missed"] == missed


@pytest.mark.parametrize(("flip", "share"), [("false", "25%"), ("true", "50%")])
def test_near_copies_are_counted_and_mirrored_ones_if_training_mirrors(rings, flip, share):
    class Drawn:
        batch_size = 16

        def draw(self, *_):
            known, new = paint(0)[0] ^ 1, paint(500)[0]
            return torch.from_numpy(np.concatenate([known[:4], known[4:8, :, ::-1], new[:8]]))

    settings = [f"data.flip={flip}", "train.steps=10", "train.batch_size=10", "run.dir=none"]
    line = memorising.describe(Drawn(), rings, recipes.resolve("diffusion", settings))
    assert line.startswith(f"{share} of 16 samples")
    assert "overfit" in line


def test_a_run_ends_by_counting_copies_among_what_it_can_afford(tiny_data, tmp_path, capsys):
    jobs.train("diffusion", tiny_data, tmp_path, steps=3)
    said = capsys.readouterr().out
    assert re.search(r"^0% of 16 samples .* \(30 of 200 were searched\)\.$", said, re.MULTILINE)
