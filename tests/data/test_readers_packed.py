"""A zip or a tar is one more kind of folder."""

import gzip
import io
import tarfile
import tracemalloc
import zipfile

import pytest

from data.layouts import LAYOUTS, SAMPLES, SIZE, files_of, tar_bytes, write, zip_bytes
from t2i_dist.data.images import Frame, conform
from t2i_dist.data.readers import archives, open_source
from t2i_dist.data.readers.leftovers import leftovers
from t2i_dist.errors import UserError

PNG = SAMPLES[0].png
PACKERS = {
    "set.zip": zip_bytes,
    "set.tar": tar_bytes,
    "set.tar.zst": lambda members: pytest.importorskip("compression.zstd").compress(
        tar_bytes(members)
    ),
    "set.tgz": lambda members: gzip.compress(tar_bytes(members)),
}


def contents(path, **flags):
    source, frame = open_source(path, **flags), Frame((SIZE, SIZE), 1)
    return source.classes, sorted(
        (conform(r.image, frame).digest, r.captions, r.label, r.split, r.fault)
        for r in source.records()
    )


def captions(path, **flags):
    return {r.name: r.fault or r.captions for r in open_source(path, **flags).records()}


@pytest.mark.parametrize("name", PACKERS)
@pytest.mark.parametrize("layout", sorted(set(LAYOUTS) - {"open-clip-table"}))
def test_every_layout_reads_inside_an_archive(tmp_path, layout, name):
    loose = LAYOUTS[layout](tmp_path / "loose")
    members = [(f"my set/{inner}", content) for inner, content in files_of(loose)]
    folder = write(tmp_path / "packed", {name: PACKERS[name](members)})
    assert contents(folder) == contents(folder / name) == contents(loose)
    assert [path.name for path in folder.iterdir()] == [name]


def test_archives_name_splits_and_classes(tmp_path):
    names = ("train/cat.zip", "train/dog.zip", "test/cat.zip")
    source = open_source(write(tmp_path, dict.fromkeys(names, zip_bytes([("0.png", PNG)]))))
    found = [(source.classes[r.label], r.split) for r in source.records()]
    assert found == [("cat", "test"), ("cat", "train"), ("dog", "train")]


def test_a_download_beside_its_unpacked_copy_stays_shut_and_is_listed(tmp_path):
    expected = contents(LAYOUTS["class-folders"](tmp_path))
    write(tmp_path, {"download.zip": zip_bytes(files_of(tmp_path))})
    assert contents(tmp_path) == expected
    assert [(name, shown) for name, _, shown in leftovers(open_source(tmp_path))] == [
        ("download.zip", True)
    ]


def test_a_stray_picture_does_not_hide_an_archive(tmp_path):
    packed = zip_bytes(files_of(LAYOUTS["captions-beside"](tmp_path / "loose")))
    folder = write(tmp_path / "set", {"all.zip": packed, "assets/banner.png": PNG})
    assert sum(name.startswith("all/") for name in captions(folder)) == len(SAMPLES)


def test_one_table_finds_the_zip_beside_it(tmp_path):
    folder = LAYOUTS["table-and-zip"](tmp_path)
    assert contents(folder / "metadata.csv") == contents(folder)


def test_names_and_links_never_leave_the_archive(tmp_path):
    write(tmp_path, {"secret.txt": "secret"})
    with tarfile.open(tmp_path / "set.tar", "w") as tar:
        for name, content in [("../../up/a.png", PNG), ("/up/a.txt", b"x"), ("up/b.png", PNG)]:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
        for name, kind, target in [
            ("up/b.txt", tarfile.SYMTYPE, str(tmp_path / "secret.txt")),
            ("up/c.png", tarfile.LNKTYPE, "up/b.png"),
            ("up/c.txt", tarfile.SYMTYPE, "a.txt"),
        ]:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            tar.addfile(info)
    expected = {"up/a.png": ("x",), "up/b.png": "no caption", "up/c.png": ("x",)}
    assert captions(tmp_path / "set.tar") == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["secret.txt", "set.tar"]


def test_zips_from_macos_and_windows(tmp_path):
    packed = zip_bytes([("ZZZ/a.png", PNG), ("dog\\a.png", PNG), ("__MACOSX/dog/._a.png", "")])
    write(tmp_path, {"set.zip": packed.replace(b"ZZZ/", "猫/".encode())})  # UTF-8, and no flag
    assert open_source(tmp_path).classes == ("dog", "猫")


@pytest.mark.parametrize("name", ["set.zip", "set.tgz"])
@pytest.mark.parametrize("folder", ["", "set/"])
def test_archives_past_their_limits_are_refused(tmp_path, monkeypatch, name, folder):
    members = [(f"{folder}a.png", PNG), (f"{folder}a.txt", b"x" * (1 << 21))]
    write(tmp_path, {name: PACKERS[name](members)})
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED", 1 << 20)
    with pytest.raises(UserError, match=f"{name} unpacks to more than 1 MiB"):
        open_source(tmp_path)
    monkeypatch.undo()
    monkeypatch.setattr(archives, "MAX_MEMBERS", 1)
    with pytest.raises(UserError, match=f"{name} holds more than 1 files"):
        open_source(tmp_path)


@pytest.mark.parametrize("name", PACKERS)
def test_a_huge_caption_is_not_read(tmp_path, name):
    members = [("a.png", PNG), ("a.txt", b"x" * (16 << 20)), ("b.png", PNG), ("b.txt", "y")]
    write(tmp_path, {name: PACKERS[name](members)})
    tracemalloc.start()
    found = list(captions(tmp_path).values())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == ["a caption is over 10,000 characters", ("y",)]
    assert peak < 4 << 20


def test_a_cut_or_locked_zip_is_named(tmp_path):
    whole = zip_bytes([("a.png", PNG), ("a.txt", "x")])
    with pytest.raises(UserError, match=r"set\.zip is incomplete"):
        open_source(write(tmp_path, {"set.zip": whole[:-30]}))
    locked = bytearray(whole)
    locked[whole.index(zipfile.stringCentralDir) + 8] |= 1
    with pytest.raises(UserError, match=r"set\.zip has a password"):
        open_source(write(tmp_path, {"set.zip": bytes(locked)}))
