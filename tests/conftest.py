import gzip
import io
import os
import shutil
import signal
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub.constants import HF_HOME, HF_HUB_OFFLINE
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image

import jobs
from t2i_dist.data.prepare import MNIST
from t2i_dist.runtime import files, signals, weights


def pytest_configure():
    torch.set_num_threads(1)  # as in the jobs that the tests start, whose bits are compared
    weights.cap_timeout()  # some tests download through other libraries


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(items):
    """A process trains on one kind of device, so GPU tests run only in a session of their own."""
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if len(on_gpu) == len(items) and torch.cuda.is_available():
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.cuda.is_available = lambda: False  # CUDA may have read the variable already
    for item in on_gpu:
        item.add_marker(pytest.mark.skip(reason="needs a GPU, and `pytest -m gpu`"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On an offline machine, a GPU test is skipped if it needs weights that are not there."""
    try:
        return (yield)
    except Exception as error:
        cause = error if HF_HUB_OFFLINE and item.get_closest_marker("gpu") else None
        while cause:
            if isinstance(cause, LocalEntryNotFoundError):
                pytest.skip("its pretrained weights are not on this machine")
            cause = cause.__cause__ or cause.__context__
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, build)` is a folder that `build` fills, once for all of pytest's workers.

    An offline machine has no CLIP, so there launch/gpu.sh brings some of them ready-made.
    """
    bundled = os.environ.get("T2I_FIXTURES")
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "once"

    def get(name, build):
        with files.lock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                if bundled and Path(bundled, name).is_dir():
                    shutil.copytree(Path(bundled, name), root / name)
                else:
                    build(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return get


@pytest.fixture(scope="session", autouse=True)
def private_cache(once):
    """Our own caches start empty; pretrained weights stay where they were downloaded."""
    os.environ["HF_HOME"] = HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(once("cache", lambda folder: folder.mkdir()))


@pytest.fixture(autouse=True)
def fresh_process():
    """Undo what a command does to its process."""
    torch.set_flush_denormal(False)  # with it, SciPy's KDTree recurses without end
    handlers = {number: signal.getsignal(number) for number in signals.STOPS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
    signals.received.clear()


@pytest.fixture(scope="session")
def null_gpu():
    """The words to put before a command, for it to see GPUs that compute nothing."""
    run = Path(__file__).parent / "nullgpu/run"
    prefix = ["env", "-u", "CUDA_VISIBLE_DEVICES", f"PYTHON={sys.executable}", str(run)]
    built = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    if built.returncode:
        pytest.skip(f"the null GPU cannot be built: {built.stderr[-200:]}")
    return prefix


def read_mnist(prefix):
    images, labels = (
        np.frombuffer(gzip.decompress((MNIST / f"{prefix}-{name}-ubyte.gz").read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 28, 28), labels[8:]


def write_idx(folder, images, labels, **splits):
    """Each split is a file name's prefix, and its rows."""
    folder.mkdir()
    for prefix, rows in splits.items():
        for name, values in [("images-idx3", images[rows]), ("labels-idx1", labels[rows])]:
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            (folder / f"{prefix}-{name}-ubyte").write_bytes(header + values.tobytes())


@pytest.fixture(scope="session")
def digits():
    """MNIST's test images and labels."""
    return read_mnist("t10k")


@pytest.fixture(scope="session")
def tiny_source(once, digits):
    """IDX files of 0s, 1s and 2s: 200 to train on, and 120 to test."""

    def build(folder):
        images, labels = (array[digits[1] < 3] for array in digits)
        write_idx(folder, images, labels, train=slice(200), t10k=slice(200, 320))

    return once("tiny-source", build)


@pytest.fixture(scope="session")
def tiny_data(once, tiny_source, private_cache):
    def build(folder):
        assert jobs.command("prepare", tiny_source, "--out", folder) == 0

    return once("tiny-data", build)


@pytest.fixture(scope="session")
def other_data(once, tiny_source, private_cache):
    def build(folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("t2i_dist.data.phrasings.TOTAL", 0)
            assert jobs.command("prepare", tiny_source, "--out", folder) == 0

    return once("other-data", build)


@pytest.fixture(scope="session")
def overrides(once, tiny_data):
    """`overrides(recipe, folder)` set a recipe to a tiny run, with a teacher if it needs one."""

    def get(recipe, folder, *extra, steps=6):
        teacher = (
            [f"teacher={get.trained(jobs.TEACHERS[recipe])}"] if recipe in jobs.TEACHERS else []
        )
        return jobs.overrides(recipe, tiny_data, folder, *teacher, *extra, steps=steps)

    def trained(recipe):
        def build(folder):
            arguments = ["--config", recipe, *get(recipe, folder, "checkpoint.every=2")]
            line = [*jobs.launcher("t2i_dist.train", 1), *arguments]
            jobs.finish(jobs.start(line, CUDA_VISIBLE_DEVICES=""))

        return once(f"run-{recipe}", build)

    get.trained = trained
    return get


@pytest.fixture(scope="session")
def trained(overrides):
    """`trained(recipe)` is a finished tiny run, which tests must not change."""
    return overrides.trained


@pytest.fixture(scope="session")
def photo_tars(once):
    """Four tars as img2dataset writes them, of JPEGs in three shapes. Two cannot be decoded."""

    def build(folder):
        folder.mkdir()
        for shard in range(4):
            with tarfile.open(folder / f"{shard:05d}.tar", "w") as tar:
                for number in range(30 * shard, 30 * shard + 30):
                    name, colour = [("red", (200, 30, 30)), ("blue", (30, 30, 200))][number % 2]
                    size = [(240, 135), (150, 150), (150, 200)][number % 3]
                    image = Image.new("RGB", size, colour)
                    image.paste("white", (number, 20, number + 20, 50))
                    image.save(jpeg := io.BytesIO(), "JPEG")
                    content = jpeg.getvalue()[: -200 if number in (7, 70) else None]
                    text = f"a {name} card" + " with a mark" * (number % 5 == 0)
                    for suffix, member in [("jpg", content), ("txt", text.encode())]:
                        header = tarfile.TarInfo(f"{number:09d}.{suffix}")
                        header.size = len(member)
                        tar.addfile(header, io.BytesIO(member))

    return once("photo-tars", build)


@pytest.fixture(scope="session")
def bucket_data(once, photo_tars, private_cache):
    """Those tars, in place and in buckets."""

    def build(folder):
        options = ["--size", 32, "--fit", "buckets", "--in-place", "--test-share", 0.2]
        assert jobs.command("prepare", photo_tars, "--out", folder, *options) == 0

    return once("bucket-data", build)


@pytest.fixture(scope="session")
def small_vae(tmp_path_factory):
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    vae = AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=2, latent_channels=3, **blocks)
    vae.save_pretrained(folder := tmp_path_factory.mktemp("private") / "vae")
    return folder
