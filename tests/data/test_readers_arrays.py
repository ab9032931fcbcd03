"""NumPy's and CIFAR's files, and CIFAR-10's download."""

import functools
import gzip
import http.server
import threading

import numpy as np
import pytest

import jobs
from data.layouts import cifar_bytes, npz_bytes, tar_bytes, write
from t2i_dist.data import downloads, phrasings
from t2i_dist.data.prepared import Prepared
from t2i_dist.data.readers import open_source
from t2i_dist.errors import UserError
from t2i_dist.runtime import files

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 2, 1, 0])
CIFAR_10 = {
    "data_batch_1.bin": cifar_bytes(IMAGES[:2], LABELS[:2]),
    "data_batch_2.bin": cifar_bytes(IMAGES[2:5], LABELS[2:5]),
    "test_batch.bin": cifar_bytes(IMAGES[5:], LABELS[5:]),
    "batches.meta.txt": "ship\nfrog\ndeer\n\n",
}


def read(path, **flags):
    source = open_source(path, **flags)
    records = list(source.records())
    np.testing.assert_array_equal([r.image for r in records], IMAGES)
    return [r.captions or source.classes[r.label] for r in records]


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS},
        {"arr_0": IMAGES.transpose(0, 3, 1, 2), "arr_1": LABELS[:, None].astype(float)},
        {"X": IMAGES / np.float32(255), "y": np.eye(3)[LABELS]},
        {"data": np.asfortranarray(IMAGES / 127.5 - 1), "targets": LABELS.astype(bytes)},
        {"images": IMAGES.astype(">i4"), "labels": LABELS, "class_names": np.array(list("abc"))},
    ],
    ids=range(5),
)
def test_arrays_as_people_save_them(tmp_path, arrays):
    assert read(write(tmp_path / "a", {"set.npz": npz_bytes(**arrays)})) == list("012210")
    for name, array in arrays.items():
        np.save(write(tmp_path / "b", {"notes.md": ""}) / name, array)
    assert read(tmp_path / "b") == list("012210")


def test_arrays_of_captions(tmp_path):
    texts = np.array([[f"{n} 猫", f"take {n}"] for n in range(6)])
    write(tmp_path, {"set.npz": npz_bytes(images=IMAGES, captions=texts)})
    assert read(tmp_path) == list(map(tuple, texts.tolist()))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES, "captions": np.array([Trap()] * 6)}, "holds Python objects"),
        ({"images": IMAGES, "labels": LABELS[:5]}, "6 images, but labels has 5 rows"),
        ({"images": IMAGES}, "--caption"),
        ({"images": IMAGES, "masks": IMAGES, "labels": LABELS}, "--image-column"),
        ({"images": (IMAGES - 100.0) / 50, "labels": LABELS}, "values from -2 to 3.1"),
        ({"images": IMAGES.reshape(6, -1), "labels": LABELS}, r"images \(6, 3072\) uint8"),
    ],
)
def test_unclear_arrays_are_refused(tmp_path, arrays, message):
    with pytest.raises(UserError, match=message):
        open_source(write(tmp_path, {"set.npz": npz_bytes(**arrays)}))


def test_cifar_10_and_100(tmp_path):
    names = ["ship", "frog", "deer", "deer", "frog", "ship"]
    assert read(write(tmp_path / "10", CIFAR_10)) == names
    hundred = {"train.bin": cifar_bytes(IMAGES, LABELS * 0, LABELS)}
    hundred["fine_label_names.txt"] = CIFAR_10["batches.meta.txt"]
    assert read(write(tmp_path / "100", hundred)) == names
    with pytest.raises(UserError, match=r"test_batch\.bin is incomplete"):
        open_source(write(tmp_path / "10", {"test_batch.bin": CIFAR_10["test_batch.bin"][:-1]}))


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The file that a local server gives for `cifar10`, whose checksum is taken as published."""
    members = [(f"cifar-10-batches-bin/{name}", content) for name, content in CIFAR_10.items()]
    folder = write(tmp_path / "site", {"cifar.tar.gz": gzip.compress(tar_bytes(members))})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/cifar.tar.gz"
        download = downloads.Download(url, files.seal(folder / "cifar.tar.gz"))
        monkeypatch.setitem(downloads.DOWNLOADS, "cifar10", download)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(phrasings, "TOTAL", 0)
        monkeypatch.chdir(tmp_path)
        yield folder / "cifar.tar.gz"
        server.shutdown()


def test_cifar10_is_downloaded_once_and_prepared(served, tmp_path, capsys):
    assert jobs.command("prepare", "cifar10", "--out", "cifar10") == 0
    data = Prepared(tmp_path / "cifar10")
    np.testing.assert_array_equal(data.train.images(np.arange(len(data.train))), IMAGES[:5])
    assert data.strings(data.test.first_captions(np.arange(len(data.test)))) == ["ship"]
    download = downloads.DOWNLOADS["cifar10"]
    downloads.fetch(download).write_bytes(b"damaged in the cache")
    assert jobs.command("prepare", "cifar10", "--out", "cifar10") == 0
    assert capsys.readouterr().out.count("Downloading") == 1
    assert downloads.fetch(download).read_bytes() == served.read_bytes()


def test_a_wrong_or_missing_download_leaves_nothing(served, tmp_path, capsys):
    served.write_bytes(served.read_bytes()[:-1] + b"?")
    assert jobs.command("prepare", "cifar10", "--out", "out") == 1
    assert "does not have its published checksum" in capsys.readouterr().err
    served.unlink()
    assert jobs.command("prepare", "cifar10", "--out", "out") == 1
    assert "Cannot download" in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == [".lock"]
