"""What sets of any size need: tars in place, buckets, several ranks, and no stored features."""

import io
import json
import os
import shutil
import tarfile
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jobs
import t2i_dist
from t2i_dist import UserError, config
from t2i_dist.data import order, prepared, sharding
from t2i_dist.data.images import Frame, conform
from t2i_dist.data.loader import Loader
from t2i_dist.data.prepared import Prepared
from t2i_dist.text.clip import Clip

CPU = torch.device("cpu")
BUCKETS = ["--size", 32, "--fit", "buckets", "--test-share", 0.2]


def test_a_set_in_place_has_the_samples_of_a_copied_one_and_no_picture(
    bucket_data, photo_tars, tmp_path
):
    assert jobs.command("prepare", photo_tars, "--out", tmp_path / "copied", *BUCKETS) == 0
    ours, copied = Prepared(bucket_data), Prepared(tmp_path / "copied")
    assert not [*bucket_data.glob("train/*"), *bucket_data.glob("test/*")]
    assert len(ours.train) + len(ours.test) == 118
    skipped = (bucket_data / "skipped.jsonl").read_text().splitlines()
    assert [json.loads(line)["name"] for line in skipped] == [
        "00000.tar:000000007",
        "00002.tar:000000070",
    ]
    np.testing.assert_array_equal(ours.train.buckets, copied.train.buckets)
    for row in np.arange(len(ours.train))[:, None]:
        gap = ours.train.own_images(row).astype(int) - copied.train.own_images(row)
        assert np.abs(gap).mean() < 4  # the JPEG's own scaling is a rougher filter
    assert copied.train.images(np.arange(6)).shape == (6, 32, 32, 3)


def test_a_changed_or_cut_tar_is_noticed_and_a_moved_one_is_the_same_set(
    bucket_data, photo_tars, tmp_path
):
    data, tars = tmp_path / "data", shutil.copytree(photo_tars, tmp_path / "moved")
    shutil.copytree(bucket_data, data, symlinks=True)
    (data / "tars").unlink()
    (data / "tars").symlink_to(tars)
    train = Prepared(data).train
    assert train.data.fingerprint == Prepared(bucket_data).fingerprint
    with (tars / "00000.tar").open("r+b") as file:
        file.seek(int(train.samples["offset"][0]) + 700)
        file.write(b"other")
    with pytest.raises(UserError, match=r"00000\.tar is damaged.*Restore the tars"):
        train.images(np.arange(1))
    os.truncate(tars / "00003.tar", 10240)
    with pytest.raises(UserError, match=r"00003\.tar is incomplete"):
        Prepared(data)


def test_only_plain_tars_can_stay_in_place(photo_tars, tiny_source, tmp_path, capsys):
    packed = tmp_path / "packed"
    packed.mkdir()
    with (
        tarfile.open(photo_tars / "00000.tar") as tar,
        tarfile.open(packed / "0.tar.gz", "w:gz") as out,
    ):
        for member in tar:
            out.addfile(member, tar.extractfile(member))
    for source in (packed, tiny_source):
        assert jobs.command("prepare", source, "--out", tmp_path / "out", "--in-place") == 1
        assert "needs uncompressed WebDataset tars" in capsys.readouterr().err


@pytest.mark.parametrize(("ranks", "in_place"), [(2, True), (3, False)])
def test_several_ranks_prepare_the_same_set(ranks, in_place, photo_tars, tmp_path):
    """Two ranks take whole tars, and three take turns."""
    options = [*BUCKETS, *["--in-place"] * in_place]
    assert jobs.command("prepare", photo_tars, "--out", tmp_path / "alone", *options) == 0
    line = [*jobs.launcher("t2i_dist.prepare", ranks), photo_tars, "--out", tmp_path / "shared"]
    assert jobs.finish(jobs.start([*line, *options])).count("Skipped 2") == 1
    assert jobs.snapshot(tmp_path / "shared") == jobs.snapshot(tmp_path / "alone")


@pytest.mark.exhaustive
@pytest.mark.parametrize("reached", [f"{sharding.PARTS}/**/*.json", prepared.FEATURES])
def test_killed_ranks_are_carried_on_by_one(reached, photo_tars, bucket_data, tmp_path):
    words = [photo_tars, "--out", tmp_path / "set", *BUCKETS, "--in-place"]
    process = jobs.start([*jobs.launcher("t2i_dist.prepare", 2), *words])
    jobs.wait_for(lambda: any((tmp_path / ".set.partial").glob(reached)), process)
    jobs.kill(process)
    assert not (tmp_path / "set").exists()
    assert jobs.command("prepare", *words) == 0
    assert jobs.snapshot(tmp_path / "set") == jobs.snapshot(bucket_data)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_picture_goes_to_the_bucket_of_its_upright_shape(orientation):
    frame, exif = Frame((256, 256), 3, "buckets"), Image.Exif()
    assert frame.buckets == [(336, 192), (288, 224), (256, 256), (224, 288), (192, 336)]
    exif[0x0112] = orientation
    Image.new("RGB", (640, 480)).save(jpeg := io.BytesIO(), "JPEG", exif=exif)
    sides = conform(jpeg.getvalue(), frame).pixels.shape[:2]
    assert sides == ((224, 288) if orientation == 1 else (288, 224))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=5).filter(any))
def test_each_bucket_gets_its_share_of_the_steps_in_turn(sizes):
    seen = Counter()
    for step in range(3 * sum(sizes)):
        bucket, earlier = order.bucket_at(step, sizes)
        assert earlier == seen[bucket]
        seen[bucket] += 1
    assert [seen[bucket] for bucket in range(len(sizes))] == [3 * size for size in sizes]


def test_an_epoch_of_buckets_shows_each_image_once(bucket_data):
    train = Prepared(bucket_data).train
    loader = Loader(train, config.Data(), 0, 1, CPU)
    images = [loader.feed(step, range(1)).images.numpy() for step in range(1, len(train) + 1)]
    assert {image.shape[1:3] for image in images} == {(24, 44), (32, 32), (36, 28)}
    own = (train.own_images(row) for row in np.arange(len(train))[:, None])
    assert sorted(image.tobytes() for image in images) == sorted(image.tobytes() for image in own)


def test_only_the_transformer_takes_buckets_and_draws_other_sizes(
    bucket_data, trained, tmp_path, capsys
):
    assert jobs.command("train", *jobs.overrides("diffusion", bucket_data, tmp_path / "run")) == 1
    assert "take one fixed shape" in capsys.readouterr().err
    words = ["--prompt", "1", "--size", "45x20", "--out", tmp_path / "out"]
    assert jobs.command("sample", trained("diffusion"), *words) == 1
    assert "one fixed shape" in capsys.readouterr().err
    assert jobs.command("sample", trained("transformer"), *words) == 0
    assert Image.open(tmp_path / "out/images/000000.png").size == (45, 20)
    assert t2i_dist.load(trained("transformer")).generate("1", size=16)[0].size == (16, 16)


def test_features_that_do_not_fit_stop_the_job_and_can_be_left_to_training(
    photo_tars, tmp_path, monkeypatch, capsys
):
    words = ["prepare", photo_tars, "--out", tmp_path / "live", *BUCKETS, "--in-place"]
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert jobs.command(*words) == 1
        assert "--features live" in capsys.readouterr().err
        assert jobs.command(*words, "--features", "live") == 0
    assert not (tmp_path / "live/text/features.bin").exists()
    live = jobs.train("transformer", tmp_path / "live", tmp_path / "a", steps=3)
    monkeypatch.setattr(Clip, "bears_bf16", False)  # live features are made in fp32
    assert jobs.command("prepare", photo_tars, "--out", tmp_path / "stored", *words[4:]) == 0
    stored = jobs.train("transformer", tmp_path / "stored", tmp_path / "b", steps=3)
    jobs.assert_same_run(live, stored, tolerance=5e-3)
