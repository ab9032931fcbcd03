"""Students of other teachers than the U-Net of digits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import jobs
import t2i_dist
from t2i_dist.runs import model_file, recipes


def distill(teacher, folder, *extra):
    words = [f"teacher={teacher}", f"run.dir={folder}", "train.steps=2", "train.batch_size=4"]
    return jobs.command("train", "--config", "distill", *words, "engine.precision=fp32", *extra)


def test_a_transformers_student_trains_on_buckets_and_draws_any_size(bucket_data, tmp_path):
    teacher = jobs.train("transformer", bucket_data, tmp_path / "teacher", steps=2)
    assert distill(teacher, tmp_path / "student", "train.steps=4", *jobs.TINY_JUDGE) == 0
    student = t2i_dist.load(tmp_path / "student")
    assert student.metadata.spec.model["student_steps"] == 4
    [image] = student.generate("", size=(40, 16))
    assert (image.mode, image.size) == ("RGB", (40, 16))


def test_a_latent_student_starts_as_one_step_of_its_teacher(trained, tmp_path):
    teacher, still = trained("latent-diffusion"), ["optim.lr=1e-12", "optim.muon_lr=0"]
    assert distill(teacher, tmp_path, "model.first_time=1", *still, *jobs.TINY_JUDGE) == 0
    plain = t2i_dist.load(teacher, precision="fp32")
    sampling = plain.sampling({"steps": 1, "guidance": 1}).model_copy(update={"temperature": 1})
    [[expected]] = plain.stream(["1"], 0, sampling)
    [image] = t2i_dist.load(tmp_path, precision="fp32").generate("1")
    np.testing.assert_allclose(np.asarray(image, int), expected[..., 0], atol=1)


def test_pictures_get_the_projected_discriminator_and_digits_keep_theirs(trained, tmp_path):
    def settings(*extra):
        words = [f"teacher={trained('diffusion')}", f"run.dir={tmp_path}", *extra]
        model = recipes.resolve("distill", words).model
        return model["squash"], model["projected"]

    assert settings() == (True, False)
    assert settings("preset=pictures") == (False, True)
    assert settings("preset=pictures", "model.instance_noise=0.1") == (False, False)
    assert distill(trained("diffusion"), tmp_path, "preset=pictures") == 0
    state = jobs.state(tmp_path)
    moved = [v for name, v in state.items() if name.startswith("momentum/discriminator.heads.3")]
    assert torch.cat(moved).any()


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        ("diffusion", "sample.size=32,32", "Leave sample.size out"),
        ("latent-diffusion", "model.projected=true", "not for latents"),
    ],
)
def test_what_a_teacher_cannot_do_is_refused(trained, recipe, change, message, tmp_path, capsys):
    assert distill(trained(recipe), tmp_path / "run", change) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_teacher_without_its_encoder_is_refused(trained, tmp_path, capsys):
    model = model_file.read(trained("latent-diffusion"))
    weights = {name: tensor for name, tensor in model.weights.items() if ".encoder." not in name}
    replace(model, weights=weights).save(tmp_path / "earlier.safetensors")
    assert distill(tmp_path / "earlier.safetensors", tmp_path / "run") == 1
    assert "lacks its autoencoder's encoder" in capsys.readouterr().err
