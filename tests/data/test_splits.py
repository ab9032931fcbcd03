"""Which pictures are held out, and which are merged. CLIP has no part in that."""

import io
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from data.layouts import encode, parquet_bytes, write
from t2i_dist.data import sharding
from t2i_dist.data.images import Frame
from t2i_dist.data.readers import open_source
from t2i_dist.data.shard_writer import ShardWriter
from t2i_dist.data.summary import Account
from t2i_dist.runtime.world import World


def picture(number, format="PNG"):
    pixels = np.random.default_rng(number).integers(0, 256, (10, 12, 3), dtype=np.uint8)
    return encode(Image.fromarray(pixels), format)


def shard(files, side=8, share=None):
    """The samples, and the account of them."""
    with tempfile.TemporaryDirectory() as root:
        source, out = open_source(write(Path(root, "source"), files)), Path(root)
        sharding.write_shards(
            source, out, Frame((side, side), 3), share, World(torch.device("cpu"))
        )
        account = Account()
        return [s for part in account.counting(source, out) for s in part], account


def captioned(named):
    """From (name, number, format). A picture's caption is its number."""
    files = {f"{name}.{format}": picture(number, format) for name, number, format in named}
    return files | {f"{name}.txt": str(number) for name, number, _ in named}


def splits(files, **options):
    samples, _ = shard(files, **options)
    found = {int(sample.captions[0]): sample.entry.split for sample in samples}
    assert len(found) == len(samples)
    return found


@pytest.fixture(scope="module")
def alone():
    return {n: splits(captioned([("x", n, "png")]), share=0.4)[n] for n in range(20)}


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.dictionaries(
        st.from_regex(r"([a-c]/)?[d-z]{1,4}", fullmatch=True).map("x{}".format),
        st.tuples(st.integers(0, 19), st.sampled_from(["png", "bmp"])),
        min_size=1,
        max_size=25,
    ),
    st.sampled_from([8, 16]),
)
def test_adding_renaming_reordering_or_copying_moves_no_picture(alone, named, side):
    found = splits(captioned([(name, *rest) for name, rest in named.items()]), side=side, share=0.4)
    assert found == {number: alone[number] for number, _ in named.values()}
    assert set(alone.values()) == {"train", "test"}


def test_the_share_is_met_and_a_larger_one_only_adds():
    files = captioned([(n, n, "png") for n in range(400)])
    none, default, third = (
        {n for n, split in splits(files, share=share).items() if split == "test"}
        for share in (0, None, 0.3)
    )
    assert none == set() and default < third
    assert (len(default), len(third)) == (pytest.approx(20, abs=10), pytest.approx(120, abs=25))


def test_copies_become_one_sample_with_all_their_captions(monkeypatch):
    monkeypatch.setattr(sharding, "RECORDS_A_PART", 4)
    rows = [
        {"image": picture(n), "text": f"{n}: {take % 2}"} for take in range(3) for n in range(5)
    ]
    samples, account = shard({"set.parquet": parquet_bytes(rows)})
    assert [sample.captions for sample in samples] == [[f"{n}: 0", f"{n}: 1"] for n in range(5)]
    assert (account.kept.total(), account.merged, account.overlaps) == (5, 10, [])


def test_a_copys_folder_is_no_caption_and_its_label_is_counted():
    files = {"backup/a.png": picture(0), "owls/a.png": picture(0)}
    [sample], account = shard(files | {"owls/a.txt": "an owl"})
    assert (sample.captions, account.from_folder) == (["an owl"], 0)
    [sample], account = shard(files)
    assert (sample.labels, account.conflicts) == ([0, 1], 1)


def test_a_given_split_stays_and_its_overlaps_are_recorded():
    named = [(f"train/{n}", n, "png") for n in range(4)]
    named += [(f"test/{place}", n, "bmp") for place, n in enumerate([7, 7, 2, 8, 0])]
    _, account = shard(captioned(named))
    assert (account.kept, account.overlaps) == ({"train": 4, "test": 4}, [1, 3])
    _, account = shard(captioned(named), share=0)
    assert (account.kept, account.overlaps) == ({"train": 6}, [])


def test_shards_are_the_bytes_that_tarfile_writes(tmp_path):
    writer, expected = ShardWriter(tmp_path / "0.tar"), io.BytesIO()
    with tarfile.open(fileobj=expected, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for size in (0, 1, 512, 70_000):
            info = tarfile.TarInfo(f"{size}.png")
            info.size = size
            assert writer.add(info.name, b"x" * size) == tar.offset + 512
            tar.addfile(info, io.BytesIO(b"x" * size))
    size = writer.finish()["bytes"]
    writer.close()
    assert (tmp_path / "0.tar").read_bytes() == expected.getvalue()[:size]
