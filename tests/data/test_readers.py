"""What all layouts share, and the layouts of loose files."""

import os

import pytest

from data.layouts import CLASSES, LABELLED, LAYOUTS, SAMPLES, SIZE, write
from t2i_dist.data.images import Frame, conform
from t2i_dist.data.readers import open_source
from t2i_dist.data.readers.files import on_disk
from t2i_dist.errors import UserError

PNG = SAMPLES[0].png


def images(*names):
    return dict.fromkeys(names, PNG)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_set(tmp_path, layout):
    source = open_source(LAYOUTS[layout](tmp_path))
    records = list(source.records())
    frame = Frame((SIZE, SIZE), 1)
    found = [
        (
            conform(r.image, frame).pixels.tobytes(),
            r.captions,
            r.label,
            r.split,
            r.fault,
        )
        for r in records
    ]
    labelled = layout in LABELLED
    assert sorted(found) == sorted(
        (s.pixels.tobytes(), *(((), s.label) if labelled else ((s.caption,), None)), s.split, None)
        for s in SAMPLES
    )
    assert source.classes == (CLASSES if labelled else ())
    assert source.count in (None, len(SAMPLES))
    assert [r.name for r in source.records()] == [r.name for r in records]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_signature_follows_the_files_that_are_read(tmp_path, layout):
    path = LAYOUTS[layout](tmp_path)
    before = open_source(path).signature()
    write(tmp_path, {"README.md": "notes", ".DS_Store": "", "__MACOSX/a.tar": "", "._a.png": ""})
    assert open_source(path).signature() == before
    source = open_source(path)
    os.utime(on_disk(source.listing.file(source.files[-1])), (1, 1))
    assert open_source(path).signature() != before


def test_captions_pair_with_any_name(tmp_path):
    files = images("a.v1.jpg", "a.v2.JPG", "sub dir/猫 1.png", "b.png", "c.png")
    files |= {"a.v1.txt": "\ufeff007\r\n NA \r\n007\r\n\r\n", "a.v2.TXT": "None"}
    files |= {"sub dir/猫 1.caption": "猫", "b.png.txt": "b", "README.txt": "hello"}
    records = open_source(write(tmp_path, files)).records()
    assert [(r.name, r.captions, r.split, r.fault) for r in records] == [
        ("a.v1.jpg", ("007", "NA"), None, None),
        ("a.v2.JPG", ("None",), None, None),
        ("b.png", ("b",), None, None),
        ("c.png", (), None, "no caption"),
        ("sub dir/猫 1.png", ("猫",), None, None),
    ]


@pytest.mark.parametrize(
    "expected",
    [
        {"bus/a.png": ("bus", None), "train/a.png": ("train", None)},
        {"Train/train/a.png": ("train", "train"), "VAL/bus/a.png": ("bus", "test")},
        {"bullet train/a.png": ("bullet train", None), "test tube/a.png": ("test tube", None)},
        {"train/cat/a.png": ("cat", None), "train/dog/young/a.png": ("dog", None)},
        {"set/cat/train/a.png": ("cat", "train"), "set/dog/valid/a.png": ("dog", "test")},
        {"dog/a.png": ("dog", None)},
    ],
)
def test_folders_give_classes_and_splits(tmp_path, expected):
    source = open_source(write(tmp_path, images(*expected) | {"log.csv": "step,loss\n1,2\n"}))
    assert {r.name: (source.classes[r.label], r.split) for r in source.records()} == expected


def test_numbered_classes_sort_as_numbers(tmp_path):
    assert open_source(write(tmp_path, images("10/a.png", "9/a.png"))).classes == ("9", "10")


def test_outputs_and_link_loops_are_left_out(tmp_path):
    write(tmp_path, images("cat/a.png", "dog/a.png", "out/sheet.png"))
    write(tmp_path, {"old/manifest.json": "{}", "old/train/0.tar": ""})
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    source = open_source(tmp_path, ignore=[tmp_path / "out"])
    assert [r.name for r in source.records()] == ["cat/a.png", "dog/a.png"]


@pytest.mark.parametrize("layout", LABELLED)
@pytest.mark.parametrize(
    "text", ["\ufeffcoat\r\nankle boot \r\nbag\r\n\r\n", "0 coat\n1\tankle boot\n2: bag"]
)
def test_a_classes_file_names_the_labels(tmp_path, layout, text):
    classes = write(tmp_path, {"names.txt": text}) / "names.txt"
    source = open_source(LAYOUTS[layout](tmp_path / "set"), classes=classes)
    assert source.classes == ("coat", "ankle boot", "bag")
    assert sorted(r.label for r in source.records()) == sorted(s.label for s in SAMPLES)


@pytest.mark.parametrize(
    ("layout", "text", "message"),
    [
        ("idx", "a\nb", "label '2' is not among the 2 classes"),
        ("idx", "\n", "is empty"),
        ("idx", "Class names\na\nb\nc", "heading"),
        ("captions-beside", "a\nb", "has none"),
    ],
)
def test_a_wrong_classes_file_is_refused(tmp_path, layout, text, message):
    classes = write(tmp_path, {"names.txt": text}) / "names.txt"
    with pytest.raises(UserError, match=message):
        open_source(LAYOUTS[layout](tmp_path / "set"), classes=classes)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_column_flag_is_never_ignored(tmp_path, layout):
    with pytest.raises(UserError, match=r"no (column|field) 'blip'|have no columns"):
        open_source(LAYOUTS[layout](tmp_path), caption_column="blip")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (images("a.png"), "no captions or labels: no x.txt.*\n.*--caption"),
        (images("images/a.png", "grid.png"), "no captions or labels"),
        (images("train/a.png", "test/a.png"), "no captions or labels"),
        (images("train/a.png"), "no captions or labels"),
        (images("a.png") | {"a.txt": " \n"}, "are empty"),
        (images("a.png") | {"a.txt": "café".encode("cp1252")}, r"a\.txt .* Save it as UTF-8"),
        ({"set.rar": "Rar!"}, "Extract it first"),
        ({"a.svg": "<svg/>", "a.txt": "x"}, "only .svg pictures"),
        ({"data_batch_1": "pickle"}, "prepare cifar10"),
        ({"notes.md": ""}, "has no images"),
        ({}, "does not exist"),
    ],
)
def test_a_source_without_captions_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        open_source(write(tmp_path / "set", files))
