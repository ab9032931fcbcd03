import hashlib
import io
import json

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

import jobs
from data import layouts
from t2i_dist import config
from t2i_dist.data import captioning, phrasings, sharding
from t2i_dist.data.loader import Loader
from t2i_dist.data.prepared import Prepared
from t2i_dist.evaluation.folder import Folder
from t2i_dist.runtime import pictures
from t2i_dist.runtime.world import World
from t2i_dist.text.clip import Clip

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def few_phrasings(monkeypatch):
    monkeypatch.setattr(phrasings, "TOTAL", 0)


def contents(split):
    rows = np.arange(len(split))
    captions = split.data.strings(split.first_captions(rows))
    return sorted(zip(captions, map(bytes, split.images(rows)), strict=True))


def captioned_folder(folder, count, captions=lambda number: f"picture {number}"):
    folder.mkdir(parents=True)
    for number in range(count):
        Image.new("RGB", (40, 30), (number, 0, 200)).save(folder / f"{number:03d}.png")
        (folder / f"{number:03d}.txt").write_text(captions(number))
    return folder


def test_layouts_give_the_same_pixels_and_captions(tmp_path):
    found = {}
    for name in ("idx", "class-folders", "webdataset", "table-and-zip"):  # test_readers has all
        write = layouts.LAYOUTS[name]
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


@pytest.mark.parametrize(("owner", "step"), [(sharding._Sharder, "write_part"), (Clip, "encode")])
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
    for part in ["images with caption files", "16×16, colour", "Skipped 2", "1: a caption is over"]:
        assert part in output
    assert "5 distinct captions; 1 were cut" in output
    skipped = [
        json.loads(line)["name"] for line in (source / "out/skipped.jsonl").read_text().splitlines()
    ]
    assert skipped == ["001.png", "005.png"]
    data = Prepared(source / "out")
    sample = max([*data.train.samples, *data.test.samples], key=lambda row: row["captions"])
    assert data.strings(data.lists[sample["first"] :][: sample["captions"]]) == [
        "one",
        "two",
        "three",
    ]
    assert Image.open(io.BytesIO((source / "out/contact-sheet.png").read_bytes())).width > 200


def test_one_colour_image_makes_the_set_colour(tmp_path):
    source = captioned_folder(tmp_path / "source", 300, lambda _: "the same")
    for number in range(299):
        Image.new("L", (32, 32), number % 256).save(source / f"{number:03d}.png")
    assert jobs.command("prepare", source, "--out", tmp_path / "out") == 0
    data = Prepared(tmp_path / "out")
    assert (data.shape.size, data.shape.channels) == (32, 3)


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


def test_dozens_of_lines_stop_the_job_until_the_user_chooses(tmp_path, capsys, monkeypatch):
    translations = "".join(f"\nl{n}.utf8=word {n}" for n in range(30))
    source = captioned_folder(tmp_path / "source", 3, lambda n: f"picture {n}{translations}")
    arguments = ["prepare", source, "--out", tmp_path / "out", "--test-share", 0]
    with monkeypatch.context() as patch:
        patch.setattr(Clip, "__init__", lambda *_: pytest.fail("CLIP was loaded"))
        assert jobs.command(*arguments) == 1
    error = capsys.readouterr().err
    assert all(part in error for part in ["31 lines", "l0.utf8", "--lines first", "--lines all"])
    assert jobs.command(*arguments, "--lines", "first") == 0
    output = capsys.readouterr().out
    assert "Captions per image: 1.0 on average" in output and "No image is held out" in output
    assert [text for text, _ in contents(Prepared(tmp_path / "out").train)] == [
        f"picture {n}" for n in range(3)
    ]


def test_the_summary_and_the_sheet_show_what_training_draws(tmp_path, capsys, monkeypatch):
    source = captioned_folder(tmp_path / "source/train", 12, lambda n: f"first\nsecond\nthird {n}")
    layouts.write(
        source.parent, {"test/a.png": (source / "003.png").read_bytes(), "test/a.txt": "x"}
    )
    layouts.write(source, {"z.png": (source / "000.png").read_bytes(), "z.txt": "again"})
    layouts.write(source, {"logo.svg": "<svg/>", "logo.txt": "a logo", "song.ogg": ""})
    shown, grid = [], pictures.grid
    monkeypatch.setattr(pictures, "grid", lambda rows: shown.extend(rows) or grid(rows))
    assert jobs.command("prepare", source.parent, "--out", tmp_path / "out") == 0
    assert {text.split()[0] for text, _ in shown} >= {"first", "second", "third"}
    output = capsys.readouterr().out
    for part in ["Kept 12 training and 1 test", "1 test images are also", "Merged 1", "4 at most"]:
        assert part in output
    assert "Skipped 1," in output and "1: .svg files" in output and "left out: 2 (" in output
    merged = json.loads((tmp_path / "out/merged.jsonl").read_text())
    assert merged == {"name": "train/z.png", "into": "train/000.png"}
    assert Prepared(tmp_path / "out").overlaps.tolist() == [0]


def test_white_icons_need_another_background_and_can_train_without_text(tmp_path, capsys):
    for number in range(4):
        icon = Image.new("RGBA", (20, 20))
        icon.paste("white", (4, 4, 12 + number, 16))
        layouts.write(tmp_path, {f"source/{number}.png": layouts.encode(icon)})
    arguments = ["prepare", tmp_path / "source", "--out", tmp_path / "out", "--size", "32x16"]
    assert jobs.command(*arguments) == 1
    assert "--caption" in capsys.readouterr().err
    assert jobs.command(*arguments, "--caption", "") == 1
    assert "--background" in capsys.readouterr().err
    assert jobs.command(*arguments, "--caption", "", "--background", "navy") == 0
    data = Prepared(tmp_path / "out")
    [image] = data.train.images(np.arange(1))
    assert image.shape == (16, 32, 3)
    assert image[8, [0, 14]].tolist() == [[0, 0, 128], [255, 255, 255]]
    assert data.strings(np.arange(len(data.captions))) == [""]
    scored = Folder(tmp_path / "source", data, None, World(CPU)).pixels(np.arange(4))
    assert image.tobytes() in [each.numpy().tobytes() for each in scored]
    assert not Loader(data.train, config.Data(), 0, 2, CPU).batch(1, range(2)).labels.ge(0).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "64x"], "such as 64 or 96x64, not '64x'"),
        (["--size", "4X600"], "from 8 to 512 pixels a side, not 4×600"),
        (["--background", "transparent"], "not an opaque colour"),
        (["--background", "#ffffff00"], "not an opaque colour"),
        (["--test-share", "10"], "0.1 for a tenth"),
        (["--test-share", "nan"], "0.1 for a tenth"),
        (["--caption", "x", "--label-column", "y"], "--caption replaces all"),
    ],
)
def test_bad_options_get_one_line(tmp_path, capsys, arguments, message):
    assert jobs.command("prepare", "mnist", "--out", tmp_path / "out", *arguments) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("source", ["mnist", "folders"])
def test_a_set_of_format_1_is_already_prepared(tmp_path, format_1_set, capsys, source):
    """The hash is made here as that release made it."""
    classes, signature = json.loads((format_1_set / "manifest.json").read_text())["classes"], True
    if source == "mnist":
        classes = list("0123456789")
    else:
        source, digest = tmp_path / "source", hashlib.sha256()
        for name in sorted(f"{label}/a.png" for label in classes):
            status = (layouts.write(source, {name: layouts.SAMPLES[0].png}) / name).stat()
            digest.update(f"{name}\0{status.st_size} {status.st_mtime_ns}\0".encode())
        signature = digest.hexdigest()
    chosen = dict.fromkeys(["channels", "image_column", "caption_column", "label_column"])
    job = json.dumps([1, signature, chosen | {"size": 17, "classes": classes}], sort_keys=True)
    (format_1_set / ".job").write_text(hashlib.sha256(job.encode()).hexdigest())
    before, arguments = jobs.snapshot(format_1_set), ["prepare", source, "--out", format_1_set]
    assert jobs.command(*arguments, "--size", 17) == 0
    assert "already prepared" in capsys.readouterr().out
    assert jobs.command(*arguments) == jobs.command(*arguments, "--size", 17, "--fit", "pad") == 1
    assert jobs.snapshot(format_1_set) == before
