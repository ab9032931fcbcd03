"""Sets of few pictures, with private captions, and with test images that are absent or leaked."""

import json
import shutil

import pytest
from PIL import Image

import jobs
from t2i_dist.runs import layout, model_file

SECRET = "a client's secret sketch"


@pytest.fixture(scope="module")
def make(tmp_path_factory, digits, private_cache):
    """A captioned set of these rows of MNIST for each split, and a run on it."""

    def build(train, test):
        root = tmp_path_factory.mktemp("clients")
        for split, rows in {"train": train, "test": test}.items():
            for row in rows:
                (root / "source" / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(digits[0][row]).save(root / f"source/{split}/{row}.png")
                (root / f"source/{split}/{row}.txt").write_text(f"{SECRET} {digits[1][row]}")
        assert jobs.command("prepare", root / "source", "--out", root / "sketches") == 0
        return jobs.train("diffusion", root / "sketches", root / "run", steps=1)

    return build


@pytest.fixture(scope="module")
def leaky(make):
    return make(range(12), range(7, 15))


def scores(run, tmp_path, *options):
    assert jobs.command("evaluate", run, *options, "--json", tmp_path / "out.json") == 0
    return json.loads((tmp_path / "out.json").read_text())


def test_a_model_holds_no_path_and_no_caption_but_class_names(leaky, trained):
    content = (leaky / layout.MODEL).read_bytes()
    assert not [word for word in (SECRET, "clients", "sketches") if word.encode() in content]
    assert model_file.read(leaky).metadata.prompts == ("",)
    assert model_file.read(trained("dcgan")).metadata.prompts == ("", "0", "1", "2")


def test_a_run_that_moved_with_its_set_finds_it(leaky, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    moved = shutil.copytree(leaky.parent, tmp_path / "moved")
    arguments = ["--count", 4, "--metrics", "novelty", "--out", tmp_path / "report.html"]
    assert jobs.command("report", moved / "run", *arguments) == 0
    assert "sketches" in (tmp_path / "report.html").read_text()


def test_test_images_that_were_trained_on_are_left_out_of_novelty(leaky, tmp_path):
    novelty = scores(leaky, tmp_path, "--count", 8, "--metrics", "novelty")["novelty"]
    assert (novelty["images"], novelty["real_images"]) == (3, 3)
    assert novelty["real"] > 3


def test_real_and_generated_are_compared_at_equal_counts(leaky, tmp_path, small_inception, capsys):
    found = scores(leaky, tmp_path, "--metrics", "is,kid")
    for name, against in [("is", 0), ("kid", 8)]:
        keys = "images", "real_images", "real_split", "test_images", "set"
        assert [found[name][key] for key in keys] == [12, 12, "train", against, "sketches"]
    assert "12      12 train     8 test" in capsys.readouterr().out


def test_a_set_without_test_images_says_so(make, tmp_path, capsys):
    run = make([0], [])
    assert "has no test image, so there is no held-out loss" in capsys.readouterr().out
    novelty = scores(run, tmp_path, "--count", 4, "--metrics", "novelty")["novelty"]
    assert (novelty["real"], novelty["real_images"]) == (None, 0)
    assert "the prompts are training captions" in capsys.readouterr().out
    assert jobs.command("evaluate", run, "--metrics", "fid") == 1
    assert "needs two test images or more" in capsys.readouterr().err
    assert jobs.command("report", run, "--count", 4, "--out", tmp_path / "report.html") == 0
    jobs.train(
        "dcgan",
        run.parent / "sketches",
        tmp_path / "gan",
        "evaluate.every=2",
        "evaluate.count=10",
        steps=2,
    )


def test_a_report_of_two_sets_names_each(leaky, trained, tmp_path):
    runs = leaky / layout.MODEL, trained("dcgan") / layout.MODEL
    options = ["--count", 4, "--metrics", "novelty", "--out", tmp_path / "report.html"]
    assert jobs.command("report", *runs, *options) == 0
    page = (tmp_path / "report.html").read_text()
    for name in ("sketches", "tiny-data"):
        assert f'<td>Real images</td><td class="words">{name}</td>' in page
