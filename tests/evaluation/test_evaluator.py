import json
import random

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

import jobs
from t2i_dist import UserError
from t2i_dist.evaluation import networks, passes, verdict
from t2i_dist.evaluation.folder import label_of
from t2i_dist.runtime.world import World


def write_folder(folder, images, labels=None):
    (folder / "images").mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"images/{number}.png")
    if labels is not None:
        rows = [
            {"file_name": f"images/{n}.png", "text": str(text)} for n, text in enumerate(labels)
        ]
        (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def metrics(path):
    scores = {k: v for k, v in json.loads(path.read_text()).items() if k in verdict.TITLES}
    return {
        (name, part): score[part] for name, score in scores.items() for part in ("mean", "real")
    }


@pytest.fixture
def evaluate(tmp_path):
    def run(*arguments):
        assert jobs.command("evaluate", *arguments, "--json", tmp_path / "scores.json") == 0
        return json.loads((tmp_path / "scores.json").read_text())

    return run


@pytest.fixture(scope="module")
def unseen_digits(digits):
    return [array[digits[1] < 3][1000:1120] for array in digits]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_streamlined_inception_equals_timms(digits, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    pixels = torch.tensor(digits[0][:2])[..., None]
    plain = timm.create_model("inception_v3.tv_in1k", pretrained=True).eval().requires_grad_(False)
    images = F.interpolate(pixels[:, None, ..., 0] / 127.5 - 1, 299, mode="bilinear").repeat(
        1, 3, 1, 1
    )
    maps = plain.forward_features(images)
    expected = torch.cat([plain.forward_head(maps, True), plain.forward_head(maps)], 1)
    network = networks.inception("timm").to(device)
    torch.testing.assert_close(network(pixels.to(device)).cpu(), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(TypeError, match="uint8"):
        network(pixels.float())


def test_the_2015_network_loads_from_a_file_and_equals_torch_fidelitys(
    digits, tmp_path, monkeypatch
):
    """With random weights: the published ones are not on a model hub."""
    with monkeypatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.save({}, tmp_path / "none.pth")
        plain = FeatureExtractorInceptionV3("x", ["2048", "logits_unbiased"], tmp_path / "none.pth")
    for weight in plain.parameters():
        if weight.dim() == 4:
            torch.nn.init.kaiming_normal_(weight, generator=torch.Generator().manual_seed(0))
    torch.save(plain.state_dict(), tmp_path / "weights.pth")
    pixels = torch.tensor(digits[0][:1])[..., None]
    expected = torch.cat(plain(pixels.permute(0, 3, 1, 2).repeat(1, 3, 1, 1)), 1)
    found = networks.inception(str(tmp_path / "weights.pth"))(pixels)
    torch.testing.assert_close(found, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)
    probe = passes.inception_probe(str(tmp_path / "weights.pth"), World(pixels.device), bf16=True)
    assert torch.equal(probe.run(None, None, pixels), found)
    torch.save({"weight": random.Random()}, tmp_path / "foreign.pth")
    with pytest.raises(UserError, match="plain weights"):
        networks.inception(str(tmp_path / "foreign.pth"))


SMALL_EVALUATE = """
import sys
from t2i_dist.commands import cli
from t2i_dist.evaluation import networks
networks.TimmInception.side = 75
cli.main(["evaluate", *sys.argv[1:]])
"""


@pytest.mark.parametrize(
    ("several", "precision", "tolerance"),
    [
        (2, "fp32", 1e-4),
        pytest.param(3, "fp32", 1e-4, marks=pytest.mark.exhaustive),
        pytest.param(3, "bf16", 1e-2, marks=pytest.mark.exhaustive),
    ],
)
def test_scores_agree_on_one_rank_and_on_several(trained, tmp_path, several, precision, tolerance):
    (tmp_path / "small_evaluate.py").write_text(SMALL_EVALUATE)
    found = []
    for ranks in (1, several):
        out = tmp_path / f"{ranks}.json"
        arguments = [
            trained("dcgan") / "model.safetensors",
            "--count",
            101,
            "--precision",
            precision,
        ]
        line = [*jobs.launcher("small_evaluate", ranks), *arguments, "--json", out]
        # A cache for each, so that the real images are shared out anew too.
        output = jobs.finish(
            jobs.start(line, tmp_path, XDG_CACHE_HOME=str(tmp_path / f"cache{ranks}"))
        )
        assert output.count("Inception Score") == 1
        found.append(metrics(out))
    assert len(found[0]) == 2 * 11
    assert found[1] == pytest.approx(found[0], rel=tolerance, abs=1e-6)


def test_the_order_of_images_moves_no_score(
    evaluate, unseen_digits, tiny_data, tmp_path, small_inception
):
    images, labels = unseen_digits
    found = []
    for name, rows in [("mixed", np.arange(60)), ("sorted", np.argsort(labels[:60]))]:
        scores = evaluate(
            write_folder(tmp_path / name, images[rows], labels[rows]),
            "--data",
            tiny_data,
            "--count",
            50,
        )
        found.append(metrics(tmp_path / "scores.json"))
    assert found[0] == found[1]
    assert scores["accuracy"]["mean"] > 0.9
    assert (scores["is"]["images"], scores["is"]["network"]) == (
        50,
        "InceptionV3 (timm/inception_v3.tv_in1k)",
    )


def test_real_images_go_through_inception_once(evaluate, trained, small_inception, monkeypatch):
    seen, forward = [], networks.TimmInception.forward
    monkeypatch.setattr(
        networks.TimmInception, "forward", lambda s, x: seen.append(len(x)) or forward(s, x)
    )
    for expected in (3 * 11, 4 * 11):  # made, test and training images; then only the made ones
        evaluate(
            trained("dcgan") / "model.safetensors",
            "--count",
            11,
            "--metrics",
            "is,fid,kid,precision,recall",
        )
        assert sum(seen) == expected


def test_identical_images_give_finite_scores(
    evaluate, unseen_digits, tiny_data, tmp_path, small_inception
):
    folder = write_folder(
        tmp_path / "same", unseen_digits[0][:1].repeat(50, 0), [unseen_digits[1][0]] * 50
    )
    scores = evaluate(folder, "--data", tiny_data)
    assert np.isfinite(list(metrics(tmp_path / "scores.json").values())).all()
    assert (scores["is"]["mean"], scores["recall"]["mean"]) == pytest.approx((1, 0))
    assert scores["classifier_recall"]["mean"] < 0.1
    assert scores["quality_bar"]["passed"] is None  # 50 images are too few


def test_copies_and_wrong_labels_miss_the_bar(evaluate, digits, unseen_digits, tiny_data, tmp_path):
    def missed(name, images, labels):
        folder = write_folder(tmp_path / name, images, labels)
        return evaluate(folder, "--data", tiny_data, "--metrics", "accuracy,novelty")[
            "quality_bar"
        ]["missed"]

    images, labels = unseen_digits
    assert "novelty" in missed("copied", *(array[digits[1] < 3][:120] for array in digits))
    assert "novelty" not in missed("fresh", images, labels)
    assert "accuracy" in missed("mislabelled", images, (labels + 1) % 3)


def test_clip_scores_the_right_caption_higher(evaluate, tmp_path):
    images = np.array([[[[255, 0, 0]] * 32] * 32, [[[0, 0, 255]] * 32] * 32], np.uint8)
    captions = ["a plain red square", "a plain blue square"]
    right = evaluate(write_folder(tmp_path / "right", images, captions), "--metrics", "clip")
    wrong = evaluate(write_folder(tmp_path / "wrong", images, captions[::-1]), "--metrics", "clip")
    assert 20 < wrong["clip"]["mean"] + 1 < right["clip"]["mean"] < 40


def test_a_metric_that_cannot_be_had_says_why(unseen_digits, tiny_data, tmp_path, capsys):
    bare = write_folder(tmp_path / "bare", unseen_digits[0][:4])
    for arguments, message in [
        (["--metrics", "fid"], "needs --data"),
        (["--metrics", "accuracy", "--data", tiny_data], "name one of the set's classes"),
        (["--metrics", "fdi"], "'fid'"),
        (["--inception", "2016"], "timm, 2015 or a file"),
    ]:
        assert jobs.command("evaluate", bare, *arguments) == 1
        assert message in capsys.readouterr().err


def test_a_sentence_names_at_most_one_class():
    digits = [str(n) for n in range(10)]
    texts = ["7", "a Seven, please", "17", "seven or 8", "someone"]
    assert [label_of(text, digits) for text in texts] == [7, 7, -1, -1, -1]
    assert label_of("T-shirt/top", ["Shirt", "T-shirt/top"]) == 1
