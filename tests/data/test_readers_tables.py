import json

import pytest

from data.layouts import LAYOUTS, SAMPLES, csv_text, jsonl_text, parquet_bytes, write
from t2i_dist.data.readers import open_source
from t2i_dist.errors import UserError

CAPTIONS = {"a.png": "007", "b.png": 'red, "big"; 猫', "c.png": "NA"}
ROWS = [("file_name", "text"), *CAPTIONS.items()]
CLEAN = csv_text(ROWS)


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, dict.fromkeys(CAPTIONS, SAMPLES[0].png))


def read(path, **flags):
    return {r.name: r.fault or r.captions for r in open_source(path, **flags).records()}


VARIANTS = {
    "clean": CLEAN,
    "semicolons": csv_text(ROWS, ";"),
    "tabs": csv_text(ROWS, "\t"),
    "pipes": csv_text(ROWS, "|"),
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "header case": CLEAN.replace("file_name,text", "File Name,TEXT "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,\n\n"),
    "title": "Image, and what it shows\n\n" + CLEAN,
    "excel hint": "sep=;\n" + csv_text(ROWS, ";"),
    "spaces": CLEAN.replace(",text", ", text").replace("png,", "png, "),
    "index column": csv_text([(i or "", *row) for i, row in enumerate(ROWS)]),
    "unquoted": "".join(f"{name},{text}\n" for name, text in ROWS),
    "joined twice": CLEAN + CLEAN,
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_tables_as_people_save_them(folder, variant):
    write(folder, {"metadata.csv": VARIANTS[variant]})
    assert read(folder) == {name: (text,) for name, text in CAPTIONS.items()}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", "", "is empty"),
        ("metadata.csv", "file_name,text\n", "names no images"),
        ("metadata.csv", CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("pairs.csv", "image,text\na.png,b".encode("utf-16-le"), "Save it as UTF-8"),
        ("pairs.csv", "Bild;Satz\na.png;x", "columns are: 'Bild', 'Satz'.\n.*--image-column"),
        ("metadata.csv", "image,blip\na.png,x", "'image', 'blip'.\n.*--caption-column"),
        ("metadata.csv", "image,text,caption\na.png,x,y", "several caption columns"),
        ("items.csv", "id,Bild,text\na,b.png,x", "'id' and 'Bild'. Choose with --image-column"),
        ("metadata.csv", "image,text,text\na.png,x,y", "several caption columns"),
        ("metadata.csv", "image,text,label\na.png,x, y,z", "line 2, has 4 cells"),
        ("metadata.csv", 'image,text\na.png,x\nb.png,"cut', "line 3, is incomplete"),
        ("metadata.csv", 'image,text\na.png,"x\nb.png,5"\n', "line 2, opens a quote"),
        ("metadata.csv", "image,text\na.png,\n", "no captions or labels"),
        ("metadata.csv", "image,text\nz.png,x\n", "Cannot find .* 'z.png'"),
        ("metadata.jsonl", '\n{"image": "a.png", "te', "line 2, is incomplete"),
        ("metadata.jsonl", '"a.png"', "row 1, is no object"),
        ("metadata.jsonl", '{"image": "a.png", "text": {"en": "x"}}', "column 'text'"),
        ("captions_val.json", '{"images": [{"id": 1, "file', "is incomplete"),
        ("captions_val.json", '{"images": [{"id": 1}], "annotations": []}', "COCO's form"),
    ],
)
def test_a_bad_table_names_its_fault(folder, name, content, message):
    with pytest.raises(UserError, match=message) as error:
        open_source(write(folder, {name: content}))
    assert name in str(error.value)
    assert str(error.value).count("\n") <= 1


def test_json_values_become_text(folder):
    lines = (
        '{"file_name": "a.png", "text": 1.50}\n'
        '{"File_Name": "b.png", "Text": ["None", 7, null, "x\u2028y", "\\ud83d"]}\n'
        '{"file_name": "c.png", "text": NaN}\n{"file_name": "d.png", "text": "x"}\n{"text": "x"}'
    )
    assert read(write(folder, {"metadata.jsonl": lines})) == {
        "a.png": ("1.50",),
        "b.png": ("None", "7", "x\u2028y", "?"),
        "c.png": "no caption",
        "d.png": "image file is missing",
        "metadata.jsonl:row 5": "row names no image",
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("captions.txt", "image,caption\na.png,x\na.png,y\n./a.png,x\n"),
        ("t.csv", "image,caption_0,caption_1\na.png,x,y\n"),
        ("t.csv", csv_text([("image", "text"), ("a.png", '["x", "y"]')])),
        ("t.csv", csv_text([("image", "text"), ("a.png", "['x', 'y']")])),
        ("metadata.json", json.dumps([{"image": "a.png", "captions": ["x", "y"]}], indent=1)),
        ("metadata.parquet", parquet_bytes([{"file_name": "a.png", "text": ["x", "y"]}])),
    ],
    ids=range(6),
)
def test_all_captions_of_an_image_are_kept(folder, name, content):
    assert read(write(folder, {name: content})) == {"a.png": ("x", "y")}


def test_flags_labels_and_a_split_column(folder):
    table = "Bild,Satz,Art,split\na.png,x,dog,train\nb.png,,cat,val\nc.png,z,,restval\n"
    flags = {"image_column": "bild", "caption_column": "Satz", "label_column": "Art"}
    source = open_source(write(folder, {"t.csv": table}), **flags)
    assert source.classes == ("cat", "dog")
    assert [(r.captions, r.label, r.split, r.fault) for r in source.records()] == [
        (("x",), 1, "train", None),
        ((), 0, "test", None),
        (("z",), None, "train", None),
    ]


def test_a_folder_of_samples_is_a_table(tmp_path):
    rows = jsonl_text([{"file_name": "images/0.png", "text": "7"}])
    write(tmp_path, {"images/0.png": SAMPLES[0].png, "grid.png": b"", "metadata.jsonl": rows})
    assert read(tmp_path) == {"images/0.png": ("7",)}


def test_paths_may_leave_the_folder(folder):
    write(folder, {"lists/t.tsv": f"filepath\ttitle\n..\\a.png\tx\n{folder}/b.png\ty\n"})
    records = open_source(folder / "lists").records()
    assert [r.image.resolve() for r in records] == [folder / "a.png", folder / "b.png"]


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    LAYOUTS["metadata-jsonl"](tmp_path)
    (tmp_path / "train/00.png").rename(tmp_path / "test/00.png")
    assert read(tmp_path)["train/00.png"] == "image file is missing"


def test_one_coco_file_finds_its_images(tmp_path):
    path = LAYOUTS["coco"](tmp_path) / "annotations/captions_val2017.json"
    content = json.loads(path.read_text())
    content["annotations"][0] = {"image_id": 1, "caption": "also"}
    content["annotations"].insert(0, {"image_id": 0})
    path.write_text(json.dumps(content))
    write(tmp_path, {"train2017/10.png": b""})
    assert read(path) == {
        "../val2017/09.png": "no caption",
        "../val2017/10.png": ("also", "1"),
        "../val2017/11.png": ("2",),
    }


@pytest.mark.parametrize(
    "content",
    [
        {"gone.png": None, "a.png": "x", "b.png": ["y"]},
        {"a": {"caption": "x", "tags": "no"}, "b": {"tags": "y"}},
        [{"id": "a", "text": "x"}, {"id": "b", "text": "y"}],
    ],
)
@pytest.mark.parametrize("name", ["captions.json", "data.json"])
def test_json_keyed_by_image(folder, name, content):
    found = read(write(folder, {name: json.dumps(content)}))
    assert (found["a.png"], found["b.png"]) == (("x",), ("y",))


def test_foreign_paths_take_no_namesakes(tmp_path):
    write(tmp_path, dict.fromkeys(["cat/1.png", "cat/2.png", "dog/3.png"], SAMPLES[0].png))
    paths = ["cat/1.png", "cat/3.png", "dog/3.png", "owl/1.png"]
    table = csv_text([("image", "text"), *((f"/content/drive/{path}", path) for path in paths)])
    found = read(write(tmp_path, {"metadata.csv": table}))
    assert {name: text for name, text in found.items() if isinstance(text, tuple)} == {
        "cat/1.png": ("cat/1.png",),
        "dog/3.png": ("dog/3.png",),
    }


def test_other_tables_leave_class_folders_alone(tmp_path):
    others = {"sizes.csv": "id,width\n0,28\n", "id2label.json": '{"0": "x", "1": "y"}'}
    write(tmp_path, others | dict.fromkeys(["cat/0.png", "dog/1.png"], SAMPLES[0].png))
    assert open_source(tmp_path).classes == ("cat", "dog")
    assert read(write(tmp_path, {"items.csv": "id,text\r0,x\r"})) == {"cat/0.png": ("x",)}


def test_an_image_that_two_tables_put_in_both_splits_is_in_both(folder):
    write(folder, {f"{split}.csv": f"image,text\na.png,{split}" for split in ("train", "test")})
    found = [(r.split, r.captions) for r in open_source(folder).records()]
    assert found == [("train", ("train",)), ("test", ("test",))]


@pytest.mark.parametrize("depth", [5000, 500_000])
def test_deep_json_names_its_file(folder, depth):
    row = '{"file_name": "a.png", "text": ' + "[" * depth + "]" * depth + "}"
    with pytest.raises(UserError, match=r"metadata\.jsonl"):
        open_source(write(folder, {"metadata.jsonl": row}))
