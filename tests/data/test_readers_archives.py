"""The layouts that pack many images in a file: tars, parquet and IDX."""

import gzip
import json

import numpy as np
import pytest

from data.layouts import LAYOUTS, idx_bytes, parquet_bytes, tar_bytes, write
from t2i_dist.data.readers import open_source
from t2i_dist.errors import UserError


def read(path, **flags):
    source = open_source(path, **flags)
    return [
        r.fault or (r.image, r.captions, None if r.label is None else source.classes[r.label])
        for r in source.records()
    ]


@pytest.mark.parametrize(("name", "pack"), [("x.tar", bytes), ("x.tar.gz", gzip.compress)])
def test_tar_members_pair_in_any_order(tmp_path, name, pack):
    members = [("./a.v2.txt", "two\nzwei"), ("a.v1.JPG", "1"), ("._a.v1.JPG", "?")]
    members += [("a.v2.jpg", "2"), ("a.v1.txt", "007"), ("a.v1.pyd", "never unpickled")]
    members += [("a.v1.JPG", "3"), ("a.v1.txt", "again")]
    assert read(write(tmp_path, {name: pack(tar_bytes(members))}) / name) == [
        (b"1", ("007",), None),
        (b"2", ("two", "zwei"), None),
        (b"3", ("again",), None),
    ]


def test_json_members_and_faulty_samples(tmp_path):
    members = [(f"{key}.png", key) for key in "abcde"]
    members += [("a.json", '{"caption": 7, "label": "dog"}'), ("b.txt", b"\xe9"), ("c.json", "{")]
    members += [("e.txt", "x\ny"), ("e.json", '{"caption": "x\\ny"}'), ("f.txt", "alone")]
    assert read(write(tmp_path, {"x.tar": tar_bytes(members)})) == [
        "image file is missing",
        (b"a", ("7",), "dog"),
        "its text is not saved as UTF-8",
        "its .json is not valid",
        "no caption",
        (b"e", ("x\ny",), None),
    ]


def test_other_tar_fields_are_listed_and_can_be_named(tmp_path):
    write(tmp_path, {"x.tar": tar_bytes([("0.left.png", "L"), ("0.words", "x")])})
    with pytest.raises(UserError, match="fields are: png, words"):
        open_source(tmp_path)
    assert read(tmp_path, image_column="left.png", caption_column="words") == [(b"L", ("x",), None)]


def test_a_prepared_folder_reads_with_its_class_names(tmp_path):
    for name, label in (("train/0.tar", "2"), ("test/0.tar", "0")):
        write(tmp_path, {name: tar_bytes([("0.png", "P"), ("0.txt", "x"), ("0.cls", label)])})
    assert open_source(tmp_path).classes == ("0", "2")
    write(tmp_path, {"manifest.json": json.dumps({"classes": ["a", "b", "c"]}), "sheet.png": ""})
    assert read(tmp_path) == [(b"P", ("x",), "a"), (b"P", ("x",), "c")]
    assert read(tmp_path / "train") == [(b"P", ("x",), "c")]


def test_a_tar_cut_anywhere_is_incomplete(tmp_path):
    whole = tar_bytes([("0.png", bytes(2048)), ("0.txt", "x"), ("1.png", "P"), ("1.txt", "y")])
    for length in range(0, 6144, 256):
        for content in (whole[:length], gzip.compress(whole[:length])):
            with pytest.raises(UserError, match=r"x\.tar is incomplete"):
                open_source(write(tmp_path, {"x.tar": content}))


@pytest.mark.parametrize("share", [0, 0.3, 0.995])
@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("idx", "MNIST/raw/train-images-idx3-ubyte.gz"),
        ("idx", "MNIST/raw/t10k-labels-idx1-ubyte"),
        ("parquet-labels", "data/train-00000-of-00001.parquet"),
    ],
)
def test_a_cut_file_is_named_at_once(tmp_path, layout, name, share):
    whole = (LAYOUTS[layout](tmp_path) / name).read_bytes()
    with pytest.raises(UserError, match=f"{name} is incomplete"):
        open_source(write(tmp_path, {name: whole[: int(share * len(whole))]}))


def test_parquet_carries_captions_and_labels(tmp_path):
    rows = [
        {"image": {"bytes": b"A", "path": "a.png"}, "caption": ["x", "y"], "label": 1},
        {"image": {"bytes": None, "path": "b.png"}, "caption": ["z"], "label": -1},
        {"image": None, "caption": ["z"], "label": 0},
    ]
    assert read(write(tmp_path, {"x.parquet": parquet_bytes(rows, ("dog", "cat"))})) == [
        (b"A", ("x", "y"), "cat"),
        (tmp_path / "b.png", ("z",), None),
        "image file is missing",
    ]


def test_parquet_images_are_found_by_type(tmp_path):
    rows = [{"filename": "a.jpg", "jpg": b"A", "label": "dog"}]
    assert read(write(tmp_path, {"x.parquet": parquet_bytes(rows)})) == [(b"A", (), "dog")]


def test_idx_copies_count_once(tmp_path):
    raw = LAYOUTS["idx"](tmp_path) / "MNIST/raw"
    packed = raw / "train-images-idx3-ubyte.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    assert (open_source(tmp_path).count, open_source(packed).count) == (12, 9)


def test_idx_files_must_belong_together(tmp_path):
    labels = LAYOUTS["idx"](tmp_path / "a") / "MNIST/raw/train-labels-idx1-ubyte"
    LAYOUTS["idx"](tmp_path / "b")
    with pytest.raises(UserError, match="several IDX sets"):
        open_source(tmp_path)
    labels.write_bytes(idx_bytes(np.zeros(2, np.uint8)))
    with pytest.raises(UserError, match=r"9 images, but .* 2 labels"):
        open_source(tmp_path / "a")
    labels.unlink()
    with pytest.raises(UserError, match="lacks its labels"):
        open_source(tmp_path / "a")
