import json
import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import jobs
import t2i_dist
from t2i_dist import UserError
from t2i_dist.runs import model_file

GENERATORS = [recipe for recipe in jobs.METHODS if recipe != "autoencoder"]


def pixels(images):
    return np.stack(images).astype(int)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recipe", GENERATORS)
def test_an_image_depends_on_prompt_seed_and_index_alone(trained, recipe, device, tmp_path):
    alone = shutil.copy(trained(recipe) / "model.safetensors", tmp_path / "alone.safetensors")
    pipeline = t2i_dist.load(alone, device, "fp32")
    images = pipeline.generate(["1", "2", "1", "a rather long way to ask for a zero"], seed=5)
    assert {(image.mode, image.size) for image in images} == {("L", (28, 28))}
    together = pixels(images)
    pipeline.batch_size = 1
    assert np.abs(pixels(pipeline.generate(["1", "1"], seed=5)) - together[[0, 2]]).max() <= 1
    assert np.abs(pixels(pipeline.generate("2", seed=5)) - together[1]).max() <= 1
    assert not np.array_equal(together[0], together[2])
    assert not np.array_equal(together[0], pixels(pipeline.generate("1", seed=6))[0])


def test_generators_lists_and_none_seed_as_in_diffusers(trained):
    pipeline = t2i_dist.load(trained("dcgan"), precision="fp32")

    def draw(seed, prompts=("1", "1")):
        return pixels(pipeline.generate(prompts, seed))

    def generator(seed):
        return torch.Generator().manual_seed(seed)

    moving = generator(3)
    assert np.array_equal(draw(moving), draw(generator(3)))
    assert not np.array_equal(draw(moving), draw(generator(3)))
    assert not np.array_equal(draw(generator(3)), draw(generator(4)))
    for make in (int, np.int64, generator):
        listed, alone = draw([make(5), make(6)]), [draw(make(n), ["1"])[0] for n in (5, 6)]
        assert np.abs(listed - alone).max() <= 1 < np.abs(listed[0] - listed[1]).max()
    assert np.array_equal(draw(np.array([5, 6])), draw((5, 6)))
    torch.manual_seed(0)
    first, second = draw(None), draw(None)
    torch.manual_seed(0)
    assert np.array_equal(draw(None), first)
    assert not np.array_equal(first, second)
    for bad, message in [
        ([1], "1 seeds for 2 prompts"),
        (1.5, "whole number"),
        ("7", "'7' is not"),
    ]:
        with pytest.raises(UserError, match=message):
            draw(bad)


def test_steps_guidance_and_a_negative_prompt_each_act(trained):
    pipeline = t2i_dist.load(trained("diffusion"), precision="fp32")
    changes = [{}, {"steps": 5}, {"guidance": 9}, {"guidance": 9, "negative": "2"}]
    assert len({pixels(pipeline.generate("1", **change)).tobytes() for change in changes}) == 4
    same = pixels(pipeline.generate("1", guidance=9, negative="1"))
    assert np.abs(same - pixels(pipeline.generate("1", guidance=1))).max() <= 1
    assert (len(pipeline.generate("")), pipeline.generate([])) == (1, [])


@pytest.mark.parametrize(
    ("recipe", "prompt", "changes", "message"),
    [
        ("dcgan", "1", {"negative": "2"}, "A dcgan model has no setting `negative`"),
        ("dcgan", "1", {"steps": 9}, "has no setting `steps`. It takes no sampler setting"),
        ("diffusion", "1", {"steps": 0}, "steps=0 is not valid"),
        ("diffusion", "1", {"guidance": 1, "negative": "2"}, "guidance above 1"),
        ("diffusion", [7], {}, "must be text"),
        ("diffusion", "x" * 10_001, {}, "the limit is 10,000"),
        ("autoencoder", "1", {}, "latent-diffusion"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_request_that_cannot_be_met_is_refused(trained, recipe, prompt, changes, message):
    with pytest.raises(UserError, match=message):
        t2i_dist.load(trained(recipe)).generate(prompt, **changes)


def test_a_bad_model_file_is_named(trained, tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(UserError, match="no model at"):
        t2i_dist.load(tmp_path)
    for content in [(trained("dcgan") / path.name).read_bytes()[:-9], safetensors.torch.save({})]:
        path.write_bytes(content)
        with pytest.raises(UserError, match="incomplete, or is not a model file"):
            t2i_dist.load(tmp_path)
    safetensors.torch.save_file({}, path, {model_file.KEY: '{"format_version": 99}'})
    with pytest.raises(UserError, match="Upgrade t2i-dist"):
        t2i_dist.load(tmp_path)


def test_sample_writes_a_folder_that_prepare_reads(trained, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_bytes("\ufeff2\r\n\r\n<b>007</b>, 七\r\n".encode())
    run, out = trained("diffusion"), tmp_path / "out"
    assert jobs.command("sample", run, "--prompt", "1", "--count", 9, "--out", out) == 0
    assert (
        jobs.command("sample", run, "-p", "1", "--prompts", prompts, "--count", 2, "--out", out)
        == 0
    )
    rows = [json.loads(line) for line in (out / "metadata.jsonl").read_text().splitlines()]
    texts = [row["text"] for row in rows]
    assert texts == ["1", "1", "2", "2", "<b>007</b>, 七", "<b>007</b>, 七"]
    assert sorted((out / "images").iterdir()) == [out / row["file_name"] for row in rows]
    written = pixels([Image.open(out / row["file_name"]) for row in rows])
    np.testing.assert_array_equal(written, pixels(t2i_dist.load(run).generate(texts)))
    assert Image.open(out / "grid.png").height > 3 * 28
    assert jobs.command("prepare", out, "--out", tmp_path / "again") == 0
    splits = json.loads((tmp_path / "again/manifest.json").read_text())["splits"]
    assert splits["train"]["count"] + splits["test"]["count"] == 6  # the pixels decide the split


def test_sample_does_not_overwrite_a_users_set(trained, tmp_path, capsys):
    (tmp_path / "metadata.jsonl").write_text("mine")
    assert jobs.command("sample", trained("dcgan"), "--prompt", "1", "--out", tmp_path) == 1
    assert "was not written by `sample`" in capsys.readouterr().err
    assert jobs.snapshot(tmp_path) == {"metadata.jsonl": b"mine"}


def imported_by(*arguments):
    script = "import sys; from t2i_dist.commands.cli import main\n"
    script += "main(sys.argv[1:]); print(*sys.modules)"
    return set(jobs.finish(jobs.start([sys.executable, "-c", script, *arguments])).split())


def test_commands_import_only_what_they_need(trained, overrides, tmp_path):
    assert not {"torch", "numpy", "pydantic"} & imported_by("--help")
    modules = imported_by(
        "sample", trained("diffusion"), "--prompt", "1", "--out", tmp_path / "out"
    )
    assert "torch" in modules
    assert not {"deepspeed", "open_clip", "torch._dynamo"} & modules
    modules = imported_by("train", *overrides("diffusion", tmp_path / "run", steps=1))
    assert not {"open_clip", "huggingface_hub"} & modules


@pytest.mark.parametrize("recipe", GENERATORS)
def test_bf16_trains_and_samples_close_to_fp32(recipe, overrides, tmp_path):
    settings = overrides(recipe, tmp_path, "engine.precision=bf16", "log.samples_every=0", steps=2)
    assert jobs.command("train", "--config", recipe, *settings) == 0
    assert all(count == 2 for name, count in jobs.state(tmp_path).items() if "updates/" in name)
    low, high = (t2i_dist.load(tmp_path, precision=p).generate("1") for p in ("bf16", "fp32"))
    assert np.abs(pixels(low) - pixels(high)).mean() < 4
