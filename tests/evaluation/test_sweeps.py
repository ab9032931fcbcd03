"""Checkpoints as models, and many evaluations at once."""

import json
import shutil
from importlib.metadata import version

import pytest
import torch

import jobs
import t2i_dist
from t2i_dist import UserError
from t2i_dist.evaluation import kept, passes
from t2i_dist.evaluation.subjects import Real
from t2i_dist.runs import model_file

QUICK = ["--metrics", "accuracy,novelty", "--count", 6]


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained("diffusion"), tmp_path / "run")


@pytest.mark.parametrize("recipe", jobs.METHODS)
def test_the_last_checkpoint_is_the_model_and_an_earlier_one_is_its_own_ema(trained, recipe):
    first, _, last = jobs.checkpoints(trained(recipe))
    final, model = model_file.read(trained(recipe)), model_file.read(last)
    assert (model.fingerprint, model.metadata) == (final.fingerprint, final.metadata)
    early, state = model_file.read(first), jobs.state(first)
    assert (early.metadata.step, early.metadata.finished) == (2, False)
    assert early.fingerprint != final.fingerprint
    for name, tensor in early.weights.items():
        if f"average/{name}" in state:
            assert torch.equal(tensor.flatten(), state[f"average/{name}"])


def test_a_checkpoint_that_cannot_be_used_says_why(run, trained, tmp_path):
    first, second, third = jobs.checkpoints(run)
    shard = first / "rank-00000.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + b"1234")
    shutil.copytree(jobs.checkpoints(trained("transformer"))[1], second, dirs_exist_ok=True)
    for path, message in [
        (first, "its hash has changed"),
        (second, "is from another run"),
        (run / "checkpoints/step-6", "The run has step-00000002, step-00000004, step-00000006"),
        (shutil.copytree(third, tmp_path / "a/b/alone"), "needs its run's model.safetensors"),
    ]:
        with pytest.raises(UserError, match=message):
            t2i_dist.load(path)
    (link := tmp_path / "best").symlink_to(third)
    assert t2i_dist.load(link).generate("1") == t2i_dist.load(run).generate("1")


def test_a_checkpoint_can_teach(trained, overrides, tmp_path):
    teacher = jobs.checkpoints(trained("diffusion"))[0]
    words = overrides("distill", tmp_path, f"teacher={teacher}", "log.samples_every=0", steps=1)
    assert jobs.command("train", "--config", "distill", *words) == 0
    name = "denoiser.reader.narrow.weight"
    taught = model_file.read(tmp_path).weights[f"teacher.{name}"]
    assert torch.equal(taught.flatten(), jobs.state(teacher)[f"average/{name}"])


def test_a_sweep_equals_single_evaluations_and_measures_real_images_once(
    run, tmp_path, monkeypatch, capsys
):
    def evaluate(target, *words):
        assert jobs.command("evaluate", target, *QUICK, "--seed", 3, *words, "--json", out) == 0
        return json.loads(out.read_text())

    out, reals, measure = tmp_path / "scores.json", [], passes.measure
    monkeypatch.setattr(
        passes, "measure", lambda *given: reals.append(type(given[0]) is Real) or measure(*given)
    )
    first, second, _ = jobs.checkpoints(run)
    alone, once = evaluate(first, "--guidance", 9), sum(reals)
    record = [alone[key] for key in ("step", "seed", "guidance", "set", "version")]
    assert record == [2, 3, 9, "tiny-data", version("t2i-dist")]
    assert (alone["sampler"]["solver"], alone["sampler"]["steps"]) == ("adams", 2)

    (second / "manifest.json").write_text("{")
    swept = evaluate(run, "--checkpoints", "--guidance", "1,9", "--guidance", 9)
    assert sum(reals) == 2 * once
    assert [(each["step"], each["guidance"]) for each in swept] == [(2, 1), (2, 9), (6, 1), (6, 9)]
    assert swept[1] == alone | {"subject": str(run)}
    assert len({each["novelty"]["mean"] for each in swept}) == len(kept.recall(run)) == 4
    output = capsys.readouterr().out
    assert "Skipped step-00000004" in output and f"{swept[3]['novelty']['mean']:.3f}" in output


def test_a_bad_sweep_scores_nothing(run, tiny_source, capsys):
    for words, message in [
        ([run, "--guidance", "2,1000"], "guidance=1000.0 is not valid"),
        ([run, "--steps", "2,x"], "'x' is not a valid integer"),
        ([tiny_source, "--checkpoints"], "is not a run"),
        ([run / "model.safetensors", "--checkpoints"], "has no checkpoint to score"),
    ]:
        assert jobs.command("evaluate", *words, *QUICK) != 0
        assert message in capsys.readouterr().err
    assert not kept.recall(run)
