"""Damaged sets and sources give an error that names a file, or else the right result.

FUZZ_ROUNDS=30 makes the same tests run 30 times as long.
"""

import os
import random
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

import jobs
from data.layouts import LAYOUTS, files_of, write, zip_bytes
from t2i_dist.data import prepared
from t2i_dist.data.decoding import BadImage
from t2i_dist.data.images import Frame, conform
from t2i_dist.data.prepared import Prepared
from t2i_dist.data.readers import open_source
from t2i_dist.data.readers.leftovers import leftovers
from t2i_dist.errors import UserError

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
SNIPPETS = [b'"', b"\n", b",", b"[", b"{", b"\0", b"\\ud800", b"null", b"[]", b"{}", b"-1", b"../"]


def mutate(content, rng):
    """A flipped bit, zeros, a cut, or bytes that are inserted, removed or moved."""
    at, size = rng.randrange(len(content)), rng.choice([1, 4, 64, 4096])
    head, piece, tail = content[:at], content[at : at + size], content[at + size :]
    flipped = head + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]
    inserted = head + rng.choice(SNIPPETS) + rng.choice([piece, b""]) + tail
    zeroed, moved = head + bytes(len(piece)) + tail, head + tail + piece
    return rng.choice([flipped, flipped, flipped, zeroed, head, head + tail, inserted, moved])


@contextmanager
def changed(path, change):
    whole = path.read_bytes()
    path.write_bytes(change(whole))
    yield
    path.write_bytes(whole)


def everything(split):
    rows = np.arange(len(split))
    return (
        split.samples.tobytes(),
        split.first_captions(rows).tolist(),
        split.images(rows).tobytes(),
    )


def numbers(data):
    return np.arange(len(data.captions))


# Each is the first thing that is asked of a newly opened set.
READS = {
    "manifest": lambda data: (data.shape, data.manifest, data.fingerprint, len(data.test)),
    "train": lambda data: everything(data.train),
    "test": lambda data: everything(data.test),
    "overlaps": lambda data: data.overlaps.tolist(),
    "strings": lambda data: data.strings(numbers(data)),
    "features": lambda data: [rows.tobytes() for rows in data.features(numbers(data))],
    "all features": lambda data: data.all_features().tobytes(),
}


def attempts(folder):
    """Each read's result, or None for a clear error."""
    results = {}
    for name, read in READS.items():
        try:
            results[name] = read(Prepared(folder))
        except UserError as error:
            assert str(folder) in str(error)
            results[name] = None
    return results


@pytest.fixture
def new_set(once, private_cache, tmp_path):
    def build(folder):
        source = LAYOUTS["captions-beside"](folder / "source")
        write(source, {"test/z.png": (source / "train/00.png").read_bytes(), "test/z.txt": "z"})
        assert jobs.command("prepare", source, "--out", folder / "set") == 0

    return shutil.copytree(once("set-to-damage", build) / "set", tmp_path / "set")


def test_no_changed_byte_changes_a_result_without_an_error(new_set):
    expected, rng = attempts(new_set), random.Random(0)
    assert None not in expected.values() and expected["overlaps"] == [3]
    for name in [*Prepared(new_set).manifest["files"], *[prepared.MANIFEST] * 8]:
        errors = 0
        for _ in range(10 * ROUNDS):
            with changed(new_set / name, lambda whole: mutate(whole, rng)):
                found = attempts(new_set)
            assert [read for read in READS if found[read] not in (None, expected[read])] == [], name
            errors += None in found.values()
        assert errors, name


@pytest.mark.parametrize("name", [prepared.FEATURES, prepared.STRINGS, "train/000000.tar"])
def test_damage_after_opening_is_found_too(new_set, name):
    data = Prepared(new_set)
    data.check(list(data.manifest["files"]))
    with (
        changed(new_set / name, lambda whole: bytes(len(whole))),
        pytest.raises(UserError, match=name),
    ):
        for read in READS.values():
            read(data)


def test_a_set_of_format_1_is_checked_by_whole_files(format_1_set):
    expected, rng = attempts(format_1_set), random.Random(0)
    assert None not in expected.values() and expected["overlaps"] == []
    for name in Prepared(format_1_set).manifest["files"]:
        with changed(format_1_set / name, lambda whole: bytes(len(whole))):
            found = attempts(format_1_set)
        assert None in found.values(), name
        assert all(found[read] in (None, expected[read]) for read in READS), name
    for _ in range(30 * ROUNDS):  # its manifest has no checksum, but causes no traceback
        with changed(format_1_set / prepared.MANIFEST, lambda whole: mutate(whole, rng)):
            attempts(format_1_set)


@pytest.mark.parametrize("note", ["", "5", "[5]", "[" * 10_000], ids=range(4))
def test_a_damaged_note_of_a_sets_place_is_made_again(new_set, note):
    data = Prepared(new_set)
    data.remember()
    prepared._note(data.fingerprint).write_text(note)
    assert prepared.last_seen(data.fingerprint) == []
    data.remember()
    assert prepared.last_seen(data.fingerprint) == [new_set.resolve()]


def read_whole(path):
    source = open_source(path)
    assert source.signature() and all(left.reason for left in leftovers(source))
    for record in source.records():
        try:
            assert record.fault or conform(record.image, Frame((28, 28), 1)).pixels.size == 28 * 28
        except BadImage as error:
            assert str(error)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_source_is_read_or_refused_in_two_lines(tmp_path, layout):
    path, rng = LAYOUTS[layout](tmp_path / "loose"), random.Random(0)
    names = [name for name, _ in files_of(tmp_path / "loose")]
    names = [name for name in names if not name.endswith(".png")] or names
    packed = write(tmp_path, {"set.zip": zip_bytes(files_of(tmp_path / "loose"))}) / "set.zip"
    for turn in range(16 * ROUNDS):
        source, file = (
            (path, tmp_path / "loose" / rng.choice(names)) if turn % 8 else (packed, packed)
        )
        with changed(file, lambda whole: mutate(whole, rng)):
            try:
                read_whole(source)
            except UserError as error:
                assert str(error).count("\n") <= 1, error
