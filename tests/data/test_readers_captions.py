"""Caption files, masks and folder names, as people and their tools leave them."""

import json
import os

import pytest

from data.layouts import LAYOUTS, SAMPLES, tar_bytes, write
from t2i_dist.data.readers import open_source
from t2i_dist.data.readers.leftovers import leftovers
from t2i_dist.errors import UserError

PNG = SAMPLES[0].png
MASK = "a mask of another image"


def read(folder, images, texts=(), **flags):
    source = open_source(write(folder, dict.fromkeys(images, PNG) | dict(texts)), **flags)
    return {r.name: r.fault or r.captions or source.classes[r.label] for r in source.records()}


@pytest.mark.parametrize(
    ("text", "lines", "expected"),
    [
        ("A dog.\r\nA pet.\r\n\r\n", None, ("A dog.", "A pet.")),
        ("I see:\n \nA dog,\nasleep.\n\nIt is calm.", None, ("I see: A dog, asleep. It is calm.",)),
        ("A dog.\n\nA pet.", "all", ("A dog.", "A pet.")),
        ("\nA dog.\nde=Ein Hund.", "first", ("A dog.",)),
        ("A dog,\nasleep.", "joined", ("A dog, asleep.",)),
    ],
)
def test_lines_and_paragraphs(tmp_path, text, lines, expected):
    assert read(tmp_path / "loose", ["a.png"], {"a.txt": text}, lines=lines) == {"a.png": expected}
    tar = {"0.tar": tar_bytes([("a.png", PNG), ("a.txt", text)])}
    assert read(tmp_path / "tar", [], tar, lines=lines) == {"0.tar:a": expected}


def test_lines_is_never_ignored(tmp_path):
    with pytest.raises(UserError, match="Leave out --lines"):
        open_source(LAYOUTS["metadata-csv"](tmp_path), lines="first")


def test_repeat_counts_are_dropped(tmp_path):
    images = ["img/10_red fox/a.png", "img/5_owl/a.png", "img/5_owl/b.png", "img/2_owl/c.png"]
    assert list(read(tmp_path, images).values()) == ["red fox", "owl", "owl", "owl"]
    found = read(tmp_path, images, {"img/5_owl/b.txt": "a barn owl"})
    assert list(found.values()) == [("red fox",), ("owl",), ("owl",), ("a barn owl",)]
    assert set(read(tmp_path / "dates", ["2024_05/a.png", "2024_06/a.png"]).values()) == {
        "2024_05",
        "2024_06",
    }


@pytest.mark.parametrize("folder", ["part2", "images", "train"])
def test_a_folder_that_names_no_subject_gives_no_caption(tmp_path, folder):
    found = read(tmp_path, [f"{folder}/a.png", "owl/a.png", "owl/b.png"], {"owl/a.txt": "x"})
    assert found == {f"{folder}/a.png": "no caption", "owl/a.png": ("x",), "owl/b.png": ("owl",)}


def test_parallel_trees_pair_by_place_or_by_a_unique_name(tmp_path):
    flowers = {"text_c10/class_1/image_1.txt": "x\ny", "text_c10/class_2/image_2.txt": "z"}
    found = read(tmp_path / "a", ["jpg/image_1.jpg", "jpg/image_2.jpg"], flowers)
    assert list(found.values()) == [("x", "y"), ("z",)]
    texts = {"train/captions/1.txt": "x", "test/captions/2.txt": "y"}
    images = ["train/images/1.png", "test/images/1.png", "train/images/2.png"]
    found = read(tmp_path / "b", images, texts)
    assert found == dict.fromkeys(images, "no caption") | {"train/images/1.png": ("x",)}


def test_boxes_and_photo_metadata_are_no_captions(tmp_path):
    others = {"labels/a.txt": "0 0.5 0.5 0.25 0.125\n", "cat/a.png.json": '{"title": "a.png"}'}
    assert read(tmp_path, ["cat/a.png", "dog/b.png"], others) == {
        "cat/a.png": "cat",
        "dog/b.png": "dog",
    }


def test_json_files_give_captions_where_text_files_do_not(tmp_path):
    texts = {f"{name}.json": json.dumps({"caption": "json", "blip": name}) for name in "ab"}
    texts |= {"a.txt": "text", "c.json": "[" * 200_000}
    images, bad = ["a.png", "b.png", "c.png"], "its .json is not valid"
    assert list(read(tmp_path, images, texts).values()) == [("text",), ("json",), bad]
    assert list(read(tmp_path, [], caption_column="blip").values()) == [("a",), ("b",), bad]


@pytest.mark.parametrize("mask", ["{}-masklabel.png", "{}_mask.png", "masks/{}.png"])
def test_masks_are_left_out(tmp_path, mask):
    masks = [mask.format("a"), mask.format("b")]
    found = read(tmp_path, ["a.png", "b.jpg", *masks], {"a.txt": "x", "b.txt": "y"})
    assert found == {"a.png": ("x",), "b.jpg": ("y",)} | dict.fromkeys(masks, MASK)
    assert [read(tmp_path, [], caption="z")[name] for name in masks] == [MASK, MASK]


def test_pictures_of_masks_are_kept(tmp_path):
    images = ["mask/1.png", "no mask/1.png", "mask/gas_mask.png"]
    assert MASK not in read(tmp_path, images).values()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("text", ["a digit", ""])
def test_one_caption_replaces_all_and_keeps_the_split(tmp_path, layout, text):
    source = open_source(LAYOUTS[layout](tmp_path), caption=text)
    found = sorted((r.captions, r.label, r.split, r.fault) for r in source.records())
    assert (source.classes, found) == ((), sorted(((text,), None, s.split, None) for s in SAMPLES))


def test_odd_files_do_not_stop_the_walk(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe.txt")
    assert read(tmp_path, ["a.png", "pipe.png"], {"a.txt": "x"})["a.png"] == ("x",)


def test_every_file_is_used_or_has_a_reason(tmp_path):
    names = ["a.txt", "a.svg", "b.svg", "b.txt", "c.txt", "README.txt", "a.ogg", "more.rar"]
    source = open_source(write(tmp_path, dict.fromkeys(names, "x") | {"a.png": PNG}))
    left = list(leftovers(source))
    assert sorted([*source.files, *(name for name, *_ in left)]) == sorted([*names, "a.png"])
    assert {name: reason.split(";")[0] for name, reason, is_sample in left if is_sample} == {
        "b.svg": ".svg files are not read",
        "c.txt": "a caption without an image",
        "more.rar": "an archive that was not opened",
    }
