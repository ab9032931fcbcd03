import hashlib
import io
import json

import numpy as np
import pytest
import webdataset
from PIL import Image

import jobs
from data import layouts
from t2i_dist.data import captioning, phrasings, sharding
from t2i_dist.data.prepared import Prepared
from t2i_dist.text.clip import Clip


@pytest.fixture(autouse=True)
def few_phrasings(monkeypatch):
    monkeypatch.setattr(phrasings, "TOTAL", 0)


def contents(split):
    rows = np.arange(len(split))
    captions = split.data.strings(split.first_captions(rows))
    return sorted(zip(captions, map(bytes, split.images(rows)), strict=True))


def captioned_folder(folder, count, captions=lambda number: f"picture {number}"):
    folder.mkdir()
    for number in range(count):
        Image.new("RGB", (40, 30), (number, 0, 200)).save(folder / f"{number:03d}.png")
        (folder / f"{number:03d}.txt").write_text(captions(number))
    return folder


def test_every_layout_gives_the_same_pixels_and_captions(tmp_path):
    found = {}
    for name, write in layouts.LAYOUTS.items():
        (tmp_path / name).mkdir()
        assert (
            jobs.command("prepare", write(tmp_path / name), "--out", tmp_path / f"{name}-out") == 0
        )
        data = Prepared(tmp_path / f"{name}-out")
        found[name] = (
            data.shape.size,
            data.shape.channels,
            contents(data.train),
            contents(data.test),
        )
    first = next(iter(found.values()))
    assert (*first[:2], len(first[2]), len(first[3])) == (28, 1, 9, 3)
    assert [name for name, each in found.items() if each != first] == []


def test_plain_webdataset_reads_the_shards(tiny_data, digits):
    images, labels = (array[digits[1] < 3][:200] for array in digits)
    shards = [str(path) for path in sorted(tiny_data.glob("train/*.tar"))]
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("l8"))
    np.testing.assert_array_equal([sample["png"] for sample in samples], images)
    assert [(sample["cls"], sample["txt"]) for sample in samples] == [(n, str(n)) for n in labels]
    for name, seal in json.loads((tiny_data / "manifest.json").read_text())["files"].items():
        content = (tiny_data / name).read_bytes()
        assert seal == {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


@pytest.mark.parametrize(("owner", "step"), [(sharding, "_write_part"), (Clip, "encode")])
def test_an_interrupted_job_shows_nothing_and_then_ends_with_the_same_bytes(
    tmp_path, monkeypatch, owner, step
):
    monkeypatch.setattr(sharding, "RECORDS_A_PART", 7)
    monkeypatch.setattr(captioning, "TOKENS_A_COMMIT", 40)
    source, calls, real = captioned_folder(tmp_path / "source", 30), [], getattr(owner, step)

    def counted(*arguments):
        result = real(*arguments)
        calls.append(None)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, step, counted)
    stop_at = None
    assert jobs.command("prepare", source, "--out", tmp_path / "unbroken") == 0
    needed = len(calls)
    stop_at = needed + 3
    assert jobs.command("prepare", source, "--out", tmp_path / "out") == 130
    assert not (tmp_path / "out").exists()
    assert jobs.command("prepare", source, "--out", tmp_path / "out") == 0
    assert len(calls) == 2 * needed + 1  # only the interrupted piece was done twice
    assert jobs.snapshot(tmp_path / "out") == jobs.snapshot(tmp_path / "unbroken")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source", "unbroken"]


def test_the_summary_counts_what_was_skipped_and_cut(tmp_path, capsys):
    texts = {0: "long " * 100, 1: "x" * 10_001, 2: "one\ntwo\nthree"}
    source = captioned_folder(tmp_path / "source", 40, lambda n: texts.get(n, "the same"))
    (source / "005.png").write_bytes(b"not an image")
    assert jobs.command("prepare", source, "--out", source / "out", "--size", 16) == 0
    output = capsys.readouterr().out
    for part in ["captions beside images", "16×16, colour", "Skipped 2", "1: a caption is over"]:
        assert part in output
    assert "5 distinct captions; 1 were cut" in output
    skipped = [
        json.loads(line)["name"] for line in (source / "out/skipped.jsonl").read_text().splitlines()
    ]
    assert skipped == ["001.png", "005.png"]
    data = Prepared(source / "out")
    sample = data.train.samples[1]
    assert data.strings(data.lists[sample["first"] :][: sample["captions"]]) == [
        "one",
        "two",
        "three",
    ]
    assert Image.open(io.BytesIO((source / "out/contact-sheet.png").read_bytes())).width > 200


def test_one_colour_image_makes_the_set_colour(tmp_path):
    source = captioned_folder(tmp_path / "source", 300, lambda _: "the same")
    for number in range(299):
        Image.new("L", (32, 32)).save(source / f"{number:03d}.png")
    assert jobs.command("prepare", source, "--out", tmp_path / "out") == 0
    data = Prepared(tmp_path / "out")
    assert (data.shape.size, data.shape.channels, len(data.test)) == (32, 3, 15)


def test_many_bad_images_are_an_error(tmp_path, capsys):
    source = captioned_folder(tmp_path / "source", 24)
    for path in sorted(source.glob("*.png"))[::2]:
        path.write_bytes(b"")
    assert jobs.command("prepare", source, "--out", tmp_path / "out") == 1
    assert "12 of the first 24 samples cannot be used, such as 000.png" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_an_existing_folder_is_never_overwritten(tmp_path, capsys):
    source, out = captioned_folder(tmp_path / "source", 3), tmp_path / "out"
    assert (
        jobs.command("prepare", source, "--out", out)
        == jobs.command("prepare", source, "--out", out)
        == 0
    )
    assert "already prepared" in capsys.readouterr().out
    before = jobs.snapshot(tmp_path)
    assert jobs.command("prepare", source, "--out", out, "--size", 32) == 1
    assert jobs.command("prepare", "mnist", "--out", source) == 1
    assert capsys.readouterr().err.count("already holds something else") == 2
    assert jobs.snapshot(tmp_path) == before


def test_the_unseen_phrasings_share_no_template_with_training(pytestconfig):
    lines = (pytestconfig.rootpath / "benchmarks/unseen_phrasings.txt").read_text().splitlines()
    unseen = {line for line in lines if not line.startswith("#")}
    templates = phrasings._templates(phrasings.SUBJECTS + phrasings.DIGIT_SUBJECTS)
    assert len(unseen) == 40
    assert not unseen & {
        f"{opening} {subject}{ending}".strip() for opening, subject, ending in templates
    }


def test_the_working_folder_is_not_replaced(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert jobs.command("prepare", "mnist", "--out", ".") == 1
    assert "must be a new folder" in capsys.readouterr().err
