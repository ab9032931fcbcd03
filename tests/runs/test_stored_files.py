"""Damaged and crafted model files and checkpoints give an error, or the whole file's result.

FUZZ_EXAMPLES=20000 makes the seeded searches longer.
"""

import json
import os
import shutil
from contextlib import suppress

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from safetensors import safe_open

import jobs
import t2i_dist
from t2i_dist import UserError
from t2i_dist.runs import layout, model_file, recipes
from t2i_dist.runs.checkpoint import MANIFEST, Checkpoint
from t2i_dist.runtime import files
from t2i_dist.runtime.world import World
from t2i_dist.training import checkpoints, preflight, state

WORLD = World(torch.device("cpu"))
search = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)),
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
ODD = st.sampled_from(
    [
        *(None, True, 0, 1, -1, 4, 12, 64, 8192, 10**9, 10**400, 0.5, 1e300, float("nan")),
        *("", "../x", "\0", "\ud800", "flow", "gan", "guide", "latent", "distill", "concat"),
        *([], [0], [[]], ["a"] * 3, {}, {"a": 1}),
    ]
)


def spoil(content, data):
    """Flip bits of a byte, zero a stretch, or cut the end off. Headers get half of the tries."""
    head = int.from_bytes(content[:8], "little") + 8
    place = data.draw(
        st.integers(0, min(head, len(content)) - 1) | st.integers(0, len(content) - 1)
    )
    kind, spoilt = data.draw(st.sampled_from(["flip", "flip", "zero", "cut"])), bytearray(content)
    if kind == "flip":
        spoilt[place] ^= data.draw(st.sampled_from([1, 2, 4, 32]) | st.integers(1, 255))
    else:
        end = place + data.draw(st.integers(1, 4096))
        spoilt[place : end if kind == "zero" else None] = (
            bytes(len(content[place:end])) if kind == "zero" else b""
        )
    return bytes(spoilt)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def craft(header, data):
    """Replace or delete one value, anywhere in it."""
    found = list(places(header))
    owner, key = found[data.draw(st.integers(0, len(found) - 1))]
    if data.draw(st.integers(0, 7)):
        owner[key] = data.draw(ODD)
    else:
        del owner[key]
    return header


def parts(run):
    with safe_open(run / layout.MODEL, "pt") as file:
        header = json.loads(file.metadata()[model_file.KEY])
    del header["sha256"]
    return header, safetensors.torch.load_file(run / layout.MODEL)


@search
@given(data=st.data())
def test_no_spoilt_byte_changes_a_model_in_silence(trained, tmp_path, data):
    whole = trained("diffusion") / layout.MODEL
    (path := tmp_path / layout.MODEL).write_bytes(spoil(whole.read_bytes(), data))
    with suppress(UserError):
        model_file.read(path).save(tmp_path / "again")
        assert (tmp_path / "again").read_bytes() == whole.read_bytes()


@search
@given(data=st.data(), name=st.sampled_from([MANIFEST, "rank-00000.safetensors"]))
def test_no_spoilt_byte_changes_a_checkpoint_in_silence(trained, tmp_path, data, name):
    whole = jobs.checkpoints(trained("diffusion"))[-1]
    copy = shutil.copytree(whole, tmp_path / layout.CHECKPOINTS / whole.name, dirs_exist_ok=True)
    (copy / name).write_bytes(spoil((whole / name).read_bytes(), data))
    with suppress(UserError):
        assert checkpoints.newest(tmp_path, WORLD)[0].progress == Checkpoint(whole).progress
        torch.testing.assert_close(jobs.state(copy), jobs.state(whole), rtol=0, atol=0)


@search
@given(data=st.data(), recipe=st.sampled_from(["diffusion", "dcgan", "guide"]))
def test_a_crafted_model_draws_or_is_refused(trained, tmp_path, data, recipe):
    header, tensors = parts(trained(recipe))
    model_file.write(tmp_path / layout.MODEL, craft(header, data), tensors)
    with suppress(UserError):
        pipeline = t2i_dist.load(tmp_path, precision="fp32")
        if {"", "1"} <= set(pipeline.metadata.prompts) and pipeline.metadata.spec.sample.steps < 99:
            assert len(pipeline.generate("1")) == 1


@search
@given(data=st.data())
def test_a_crafted_checkpoint_loads_or_is_refused(trained, overrides, tmp_path, data):
    run = shutil.copytree(trained("diffusion"), tmp_path, dirs_exist_ok=True)
    path = jobs.checkpoints(run)[-1] / MANIFEST
    files.write_checked_json(path, craft(files.read_checked_json(path), data))
    with suppress(UserError):
        config = recipes.resolve("diffusion", overrides("diffusion", run))
        inputs = preflight.check(config, 1)
        saved, start = preflight.find_start(config, inputs, WORLD)
        state.load_weights(inputs.spec.build().denoiser, "denoiser", saved)
        assert start.step in (4, 6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": {"height": 0}}, "is not a model file"),
        ({"shape": {"height": 10**9}}, "is not a model file"),
        ({"shape": {"height": 8192, "width": 8192}}, "(far larger|does not match)"),
        ({"model": {"core_width": 8192, "core_blocks": 64}}, "far larger model than it holds"),
        ({"model": {"width": 12}}, "does not match its own description"),
    ],
)
def test_a_wrong_description_is_named(trained, tmp_path, change, message):
    header, tensors = parts(trained("diffusion"))
    for section, values in change.items():
        header["spec"][section] |= values
    model_file.write(tmp_path / layout.MODEL, header, tensors)
    with pytest.raises(UserError, match=f"model.safetensors.*{message}"):
        t2i_dist.load(tmp_path)


def test_deeply_nested_headers_are_refused(tmp_path):
    deep = "[" * 200_000 + "]" * 200_000
    safetensors.torch.save_file({}, tmp_path / layout.MODEL, {model_file.KEY: deep})
    with pytest.raises(UserError, match="is not a model file"):
        t2i_dist.load(tmp_path)
    (tmp_path / MANIFEST).write_text(deep)
    with pytest.raises(ValueError, match="is damaged"):
        Checkpoint(tmp_path)


def test_a_model_with_a_zeroed_half_is_refused(trained, tmp_path):
    content = (trained("dcgan") / layout.MODEL).read_bytes()
    (tmp_path / layout.MODEL).write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(UserError, match="checksum does not match"):
        t2i_dist.load(tmp_path)
