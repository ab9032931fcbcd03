"""The whole of MNIST, its classifier and the full-size Inception: minutes on two cores."""

import numpy as np
import pytest
import scipy.ndimage
import torch

from t2i_dist.data.prepare import Options, prepare
from t2i_dist.data.prepared import Prepared
from t2i_dist.evaluation import evaluator, passes, verdict
from t2i_dist.evaluation.subjects import draw_rows
from t2i_dist.runtime.world import World

pytestmark = pytest.mark.exhaustive
WORLD = World(torch.device("cpu"))


class Given:
    batch_size, captioned = 128, False

    def __init__(self, images, labels):
        self.images, self.labels, self.count = images, labels, len(images)

    def pixels(self, rows):
        return torch.from_numpy(self.images[rows].round().clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module")
def mnist(once):
    return Prepared(once("mnist", lambda folder: prepare("mnist", folder, Options())))


def missed(data, images, labels):
    scores = evaluator.evaluate(
        Given(images, labels), data, evaluator.Options(["accuracy", "novelty"]), WORLD
    )
    return verdict.judge(scores)["missed"]


def test_the_classifier_is_good_enough_to_judge(mnist, digits):
    _, logits = passes.trained_classifier(mnist, WORLD)(torch.tensor(digits[0])[..., None])
    assert (logits.argmax(1).numpy() == digits[1]).mean() >= 0.993


def test_unseen_real_digits_pass_and_spoilt_ones_miss_the_bar(mnist):
    rows = draw_rows(mnist.test, 4000, 0)[2000:]  # beyond those that they are compared with
    images, labels = mnist.test.images(rows).astype(float), mnist.test.samples["label"][rows]
    noise = np.random.default_rng(0).normal(0, 40, images.shape)
    one_of_each = np.unique(labels, return_index=True)[1][labels]
    copies = draw_rows(mnist.train, 2000, 9)
    assert missed(mnist, images, labels) == []
    assert "classifier_distance" in missed(mnist, images + noise, labels)
    assert "classifier_distance" in missed(
        mnist, scipy.ndimage.gaussian_filter(images, (0, 1, 1, 0)), labels
    )
    assert "classifier_recall" in missed(mnist, images[one_of_each], labels)
    assert missed(mnist, images, np.roll(labels, 1)) == ["accuracy"]
    assert missed(mnist, mnist.train.images(copies), mnist.train.samples["label"][copies]) == [
        "novelty"
    ]


def test_the_first_real_digits_get_the_known_inception_score(digits):
    subject = Given(digits[0][:2000, ..., None], digits[1][:2000])
    score = evaluator.evaluate(subject, None, evaluator.Options(["is"]), WORLD)["is"]
    print(score)
    assert score["mean"] == pytest.approx(2.43, abs=0.05)
