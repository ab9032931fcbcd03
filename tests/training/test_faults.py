import os
import pickle
import shutil
import subprocess

import pytest
import torch

import jobs
from t2i_dist.methods.flow import Flow
from t2i_dist.runs import model_file
from t2i_dist.runtime import files

SHARD = "rank-00000.safetensors"


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def flip(path, place=None):
    content = bytearray(path.read_bytes())
    content[place or len(content) // 2] ^= 1
    path.write_bytes(content)


class Foreign:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def plant_pickle(path):
    path.write_bytes(pickle.dumps(Foreign(path.parents[2] / "ran")))


@pytest.mark.parametrize("name", [SHARD, "manifest.json"])
@pytest.mark.parametrize("damage", [cut, flip, os.remove, plant_pickle])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(run, trained, damage, name, capsys):
    damage(run.folder / "checkpoints/step-00000006" / name)
    (run.folder / "model.safetensors").unlink()
    assert run.train() == 0
    output = capsys.readouterr().out
    assert f"step-00000006/{name} is" in output
    assert "Resuming from step 4" in output
    assert (run.folder / "checkpoints/damaged-step-00000006").is_dir()
    assert not (run.folder / "ran").exists()
    jobs.assert_same_run(run.folder, trained("diffusion"))


def reseal(checkpoint, **changes):
    manifest = files.read_checked_json(checkpoint / "manifest.json")
    manifest |= {"shards": {SHARD: files.seal(checkpoint / SHARD)}, **changes}
    files.write_checked_json(checkpoint / "manifest.json", manifest)


def test_a_pickle_with_the_right_hash_runs_no_code(run):
    plant_pickle(run.folder / "checkpoints/step-00000006" / SHARD)
    reseal(run.folder / "checkpoints/step-00000006")
    assert run.train("train.steps=7") == 0
    assert (run.folder / "checkpoints/damaged-step-00000006").is_dir()
    assert not (run.folder / "ran").exists()


def test_a_later_releases_checkpoint_is_not_taken_for_damaged(run, capsys):
    reseal(run.folder / "checkpoints/step-00000006", format_version=99)
    assert run.train() == 1
    assert "Upgrade t2i-dist" in capsys.readouterr().err
    assert len(jobs.checkpoints(run.folder)) == 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda path: flip(path / SHARD), "is whole"), (shutil.rmtree, "no checkpoint")],
)
def test_a_run_is_never_started_again(run, damage, message, capsys):
    for checkpoint in jobs.checkpoints(run.folder):
        damage(checkpoint)
    before = jobs.snapshot(run.folder)
    assert (run.train(), run.train("train.steps=9")) == (1, 1)
    assert capsys.readouterr().err.count(message) == 2
    assert jobs.snapshot(run.folder) == before


def test_a_full_disk_leaves_the_last_checkpoint_whole(run, overrides, tmp_path):
    """On a real, small file system, which lives and dies with a private mount namespace."""
    private = ["unshare", "--mount", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("this user cannot mount a small file system")
    (small := tmp_path / "small").mkdir()
    room = sum(path.stat().st_size for path in run.folder.rglob("*")) + 150_000
    script = f"""
        from=$1 small=$2; shift 2
        mount -t tmpfs -o size={room} none "$small" && cp -r "$from/." "$small" || exit 9
        "$@"; status=$?
        cp -r "$small" "$from.after"; exit $status
    """
    arguments = overrides("diffusion", small, "checkpoint.every=2", "checkpoint.keep=1", steps=8)
    line = [
        *private,
        "sh",
        "-c",
        script,
        "sh",
        run.folder,
        small,
        *jobs.launcher("t2i_dist.train", 1),
    ]
    output = jobs.finish(jobs.start([*line, *arguments]), 1)
    assert "No space left on device" in output
    assert "Traceback" not in output
    after = tmp_path / "run.after"
    assert jobs.snapshot(after / "checkpoints") == jobs.snapshot(run.folder / "checkpoints")
    assert jobs.command("train", *overrides("diffusion", after, steps=8)) == 0


def poison(monkeypatch, when):
    """The loss is infinite at the chosen calls, while its gradient stays finite."""
    loss, calls = Flow.loss, []

    def poisoned(method, batch):
        losses = loss(method, batch)
        if torch.is_grad_enabled() and len(batch.images) == 10:
            calls.append(None)
            losses["flow"] = losses["flow"] + (torch.inf if when(len(calls)) else 0)
        return losses

    monkeypatch.setattr(Flow, "loss", poisoned)


def test_one_bad_step_is_skipped_and_still_counts(run, monkeypatch, capsys):
    poison(monkeypatch, lambda call: call == 2)
    assert run.train("train.steps=10") == 0
    assert "Step 8 of the denoiser was not finite" in capsys.readouterr().out
    state = jobs.state(run.folder)
    assert state["updates/denoiser"] == 9
    assert all(tensor.isfinite().all() for tensor in state.values())


def test_a_loss_that_stays_bad_stops_the_run(run, monkeypatch, capsys):
    poison(monkeypatch, lambda call: True)
    assert run.train("train.steps=1000", "checkpoint.every=500") == 1
    assert "no longer finite" in capsys.readouterr().err
    assert jobs.checkpoints(run.folder)[-1].name == "step-00000006"


def test_out_of_memory_names_the_setting(run, monkeypatch, capsys):
    monkeypatch.setattr(Flow, "loss", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert run.train("train.steps=7") == 1
    assert "Lower train.micro_batch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train/000000.tar", cut, "000000.tar is incomplete"),
        ("train/000000.tar", os.remove, "000000.tar is missing"),
        ("train/000000.tar", flip, "000000.tar is damaged"),
        ("text/features.bin", flip, "features.bin is damaged"),
        ("manifest.json", cut, "manifest.json is damaged"),
        ("manifest.json", os.remove, "not a prepared set"),
    ],
)
def test_damaged_data_is_refused_before_the_first_step(
    tiny_data, tmp_path, name, damage, message, capsys
):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    damage(data / name)
    assert jobs.command("train", *jobs.overrides("diffusion", data, tmp_path / "run")) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run/tensorboard").exists()


def test_a_damaged_image_in_a_stream_names_its_shard(tiny_data, tmp_path, capsys):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    flip(data / "train/000000.tar", 512 + 80)
    arguments = jobs.overrides("diffusion", data, tmp_path / "run", "data.stream=true", steps=20)
    assert jobs.command("train", *arguments) == 1
    assert "000000.tar is damaged" in capsys.readouterr().err


def test_someone_elses_files_are_not_overwritten(overrides, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert jobs.command("train", *overrides("diffusion", tmp_path)) == 1
    assert "has its own config.yaml" in capsys.readouterr().err
    assert jobs.snapshot(tmp_path) == {"config.yaml": b"mine: 1"}


def test_under_torchrun_a_mistake_is_printed_once(overrides, tmp_path):
    arguments = overrides("diffusion", tmp_path / "run", "train.batch_size=1")
    output = jobs.finish(jobs.start([*jobs.launcher("t2i_dist.train", 2), *arguments]), None)
    assert output.count("ranks without a sample") == 1
    assert "t2i_dist/training" not in output  # torchrun adds a traceback of its own
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", jobs.TEACHERS)
def test_a_wrong_teacher_is_refused(recipe, trained, other_data, overrides, tmp_path, capsys):
    def error(*extra):
        assert jobs.command("train", "--config", recipe, *overrides(recipe, tmp_path, *extra)) == 1
        return capsys.readouterr().err

    teacher = trained(jobs.TEACHERS[recipe])
    before = jobs.snapshot(teacher)
    assert "The teacher is missing" in error("teacher=nowhere")
    assert "is a run of dcgan" in error(f"teacher={trained('dcgan')}")
    if recipe != "latent-diffusion":  # an autoencoder serves any set
        assert "made for other data" in error(f"data.dir={other_data}")
    assert "the teacher's own folder" in error(f"run.dir={teacher}")
    assert jobs.command("train", "--config", recipe, *overrides(recipe, tmp_path)) == 0
    assert jobs.snapshot(teacher) == before


def test_a_student_takes_over_a_dcgans_discriminator(trained, overrides, tmp_path, capsys):
    def train(run):
        settings = overrides("distill", tmp_path, f"start_from={run}", "optim.lr=1e-12", steps=1)
        return jobs.command("train", "--config", "distill", *settings)

    assert train(trained("diffusion")) == train(trained("paper-dcgan")) == 1
    errors = capsys.readouterr().err
    assert "has none of the networks" in errors
    assert "does not fit this model" in errors
    assert train(trained("dcgan")) == 0
    name = "discriminator.network.embed.weight"
    expected = model_file.read(trained("dcgan")).weights[name].flatten()
    torch.testing.assert_close(jobs.state(tmp_path)[f"weights/{name}"], expected)
