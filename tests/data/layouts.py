"""One small, lossless set, written in each layout that `prepare` reads.

Each writer takes a folder and returns the SOURCE path. An image's caption is its class name, so
the layouts with only labels (`LABELLED`) carry the same words as those with only captions.
"""

import csv
import gzip
import io
import json
import struct
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SIZE = 28
# IDX files hold no names, so these are the ones that their labels get.
CLASSES = ("0", "1", "2")
LABELLED = ("idx", "class-folders", "parquet-labels", "keras-arrays")


class Sample(NamedTuple):
    name: str
    pixels: np.ndarray
    label: int
    split: str

    @property
    def caption(self):
        return CLASSES[self.label]

    @property
    def png(self):
        return encode(Image.fromarray(self.pixels))


_PIXELS = np.random.default_rng(0).integers(0, 256, (12, SIZE, SIZE), dtype=np.uint8)
SAMPLES = [
    Sample(f"{index:02}.png", pixels, index % 3, "train" if index < 9 else "test")
    for index, pixels in enumerate(_PIXELS)
]
SPLITS = {split: [s for s in SAMPLES if s.split == split] for split in ("train", "test")}


def encode(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write(folder, files):
    """Write `files`, which maps names to bytes or text, and return the folder."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_as_bytes(content))
    return folder


def _as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def tar_bytes(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(_as_bytes(content))
            tar.addfile(info, io.BytesIO(_as_bytes(content)))
    return buffer.getvalue()


def zip_bytes(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return buffer.getvalue()


def npz_bytes(**arrays):
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def arrow_bytes(rows):
    table, buffer = pa.Table.from_pylist(rows), io.BytesIO()
    with pa.ipc.new_stream(buffer, table.schema) as stream:
        stream.write_table(table, 4)
    return buffer.getvalue()


def cifar_bytes(images, *labels):
    """`images` are [N, 32, 32, 3], and each of `labels` gives every record a byte."""
    planes = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
    return np.column_stack([*labels, planes]).astype(np.uint8).tobytes()


def files_of(folder):
    paths = sorted(filter(Path.is_file, folder.rglob("*")))
    return [(path.relative_to(folder).as_posix(), path.read_bytes()) for path in paths]


def parquet_bytes(rows, classes=None):
    table = pa.Table.from_pylist(rows)
    if classes:
        features = {"label": {"names": list(classes), "_type": "ClassLabel"}}
        info = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": info})
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    return buffer.getvalue()


def idx_bytes(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def csv_text(rows, separator=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def jsonl_text(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def _images(folder):
    return write(folder, {f"{s.split}/{s.name}": s.png for s in SAMPLES})


def idx(folder):
    for prefix, samples in zip(("train", "t10k"), SPLITS.values(), strict=True):
        images = idx_bytes(np.stack([s.pixels for s in samples]))
        labels = idx_bytes(np.array([s.label for s in samples], np.uint8))
        files = {f"{prefix}-images-idx3-ubyte.gz": gzip.compress(images)}
        write(folder / "MNIST/raw", files | {f"{prefix}-labels-idx1-ubyte": labels})
    return folder


def captions_beside(folder):
    return write(_images(folder), {f"{s.split}/{s.name[:2]}.txt": s.caption for s in SAMPLES})


def class_folders(folder):
    return write(folder, {f"{s.split}/{s.caption}/{s.name}": s.png for s in SAMPLES})


def metadata_jsonl(folder):
    for split, samples in SPLITS.items():
        rows = [{"file_name": s.name, "text": s.caption} for s in samples]
        write(folder, {f"{split}/metadata.jsonl": jsonl_text(rows)})
    return _images(folder)


def metadata_csv(folder):
    rows = [("file_name", "caption"), *((f"{s.split}/{s.name}", s.caption) for s in SAMPLES)]
    return write(_images(folder), {"metadata.csv": csv_text(rows)})


def open_clip_table(folder):
    rows = [(s.caption, (folder / s.split / s.name).absolute()) for s in SAMPLES]
    table = csv_text([("title", "filepath"), *rows], "\t")
    return write(_images(folder), {"pairs.csv": table}) / "pairs.csv"


def flickr_table(folder):
    rows = [("image", "caption"), *((s.name, s.caption) for s in SAMPLES * 2)]
    _images(folder / "Images")
    return write(folder, {"captions.txt": csv_text(rows)})


def _parquet(folder, cells, classes=None):
    for split, samples in SPLITS.items():
        rows = [{"image": {"bytes": s.png, "path": s.name}, **cells(s)} for s in samples]
        write(folder, {f"data/{split}-00000-of-00001.parquet": parquet_bytes(rows, classes)})
    return folder


def parquet_captions(folder):
    return _parquet(folder, lambda sample: {"text": sample.caption})


def parquet_labels(folder):
    return _parquet(folder, lambda sample: {"label": sample.label}, CLASSES)


def webdataset(folder):
    for split, samples in SPLITS.items():
        rows = [{"key": s.name[:2], "caption": s.caption, "status": "success"} for s in samples]
        members = [
            (f"{row['key']}.{field}", content)
            for s, row in zip(samples, rows, strict=True)
            for field, content in (("png", s.png), ("txt", s.caption), ("json", json.dumps(row)))
        ]
        beside = {"00000.parquet": parquet_bytes(rows), "00000_stats.json": "{}"}
        write(folder / split, {"00000.tar": tar_bytes(members), **beside})
    return folder


def coco(folder):
    for part, samples in zip(("train2017", "val2017"), SPLITS.values(), strict=True):
        content = {
            "images": [{"id": i, "file_name": s.name} for i, s in enumerate(samples)],
            "annotations": [{"image_id": i, "caption": s.caption} for i, s in enumerate(samples)],
        }
        write(folder, {f"annotations/captions_{part}.json": json.dumps(content)})
        write(folder / part, {s.name: s.png for s in samples})
    return folder


def parallel_folders(folder):
    _images(folder / "images")
    return write(folder, {f"captions/{s.split}/{s.name[:2]}.txt": s.caption for s in SAMPLES})


def json_beside(folder):
    notes = {f"{s.split}/{s.name[:2]}.json": {"url": "", "caption": s.caption} for s in SAMPLES}
    return write(_images(folder), {name: json.dumps(note) for name, note in notes.items()})


def kohya_metadata(folder):
    keyed = {f"/workspace/set/{s.split}/{s.name[:2]}": {"caption": s.caption} for s in SAMPLES}
    return write(_images(folder), {"meta_cap.json": json.dumps(keyed, indent=2)})


def table_of_ids(folder):
    rows = [("Id", "Description"), *((s.name[:2], s.caption) for s in SAMPLES)]
    made_up = csv_text([("id", "label"), *((s.name[:2], "x") for s in SAMPLES)])
    return write(_images(folder), {"items.csv": csv_text(rows), "sample_submission.csv": made_up})


def windows_paths(folder):
    rows = [("image", "text"), *((rf"D:\old\{s.split}\{s.name}", s.caption) for s in SAMPLES)]
    return write(_images(folder), {"metadata.csv": csv_text(rows)})


def table_and_zip(folder):
    rows = [("file_name", "text"), *((f"images/{s.split}/{s.name}", s.caption) for s in SAMPLES)]
    packed = zip_bytes((f"{s.split}/{s.name}", s.png) for s in SAMPLES)
    return write(folder, {"metadata.csv": csv_text(rows), "images.zip": packed})


def saved_to_disk(folder):
    for split, samples in SPLITS.items():
        rows = [{"image": {"bytes": s.png, "path": None}, "text": s.caption} for s in samples]
        files = {"data-00000-of-00001.arrow": arrow_bytes(rows), "state.json": '{"_split": null}'}
        write(folder / split, files | {"cache-1a2b.arrow": arrow_bytes(rows[:1])})
    return folder


def keras_arrays(folder):
    arrays = {}
    for split, samples in SPLITS.items():
        arrays[f"x_{split}"] = np.stack([s.pixels for s in samples])
        arrays[f"y_{split}"] = np.array([s.label for s in samples])
    return write(folder, {"set.npz": npz_bytes(**arrays)})


LAYOUTS: dict[str, Callable[[Path], Path]] = {
    writer.__name__.replace("_", "-"): writer
    for writer in (
        *(idx, captions_beside, class_folders, metadata_jsonl, metadata_csv, open_clip_table),
        *(flickr_table, parquet_captions, parquet_labels, webdataset, coco),
        *(parallel_folders, json_beside, kohya_metadata, table_of_ids, windows_paths),
        *(table_and_zip, saved_to_disk, keras_arrays),
    )
}
