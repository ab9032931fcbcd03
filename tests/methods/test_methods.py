import math
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import jobs
from t2i_dist.config import Sampling
from t2i_dist.data.loader import Batch
from t2i_dist.methods import METHODS, samplers
from t2i_dist.methods.base import Shape
from t2i_dist.models.dcgan import Logits
from t2i_dist.runs import recipes
from t2i_dist.runs.model_file import ModelSpec
from t2i_dist.seeds import StepNoise
from t2i_dist.text.features import Text

CPU, META = torch.device("cpu"), torch.device("meta")
SAMPLING = Sampling(steps=2, guidance=2, discriminator_guidance=1)


def spec(recipe, shape, *extra):
    teacher = jobs.TEACHERS.get(recipe)
    config = recipes.resolve(recipe, [*jobs.TINY[recipe], *extra, *["teacher=x"] * bool(teacher)])
    return ModelSpec(
        method=config.method,
        model=config.model,
        shape=shape,
        sample=config.sample,
        teacher=teacher and spec(teacher, shape),
    )


def batch_for(shape, device, count=3):
    features = torch.randn(count, 6, 512, generator=torch.Generator().manual_seed(0)).half()
    text = Text(features, torch.ones(count, 5, dtype=torch.bool)).to(device)
    noise = StepNoise(torch.arange(2 * count, device=device).view(-1, 2) * 2**20)
    images = noise.image(*shape.image).clamp(-1, 1)
    return Batch(
        images,
        text,
        torch.zeros(count, dtype=torch.long, device=device),
        text.take(slice(1)),
        noise,
    )


def exercise(method, batch):
    """Every loss with its backward pass, and the sampler. Returns the parameters left untrained."""
    untrained = []
    encoded = replace(batch, images=method.encode(batch.images)) if method.encode else batch
    for phase in method.phases:
        network = method.get_submodule(phase.network).train().requires_grad_()
        sum(phase.loss(encoded).values()).backward()
        untrained += [name for name, weight in network.named_parameters() if weight.grad is None]
        network.requires_grad_(False)
    return untrained, method.eval().illustrate(batch, SAMPLING)


def test_the_tests_cover_every_method():
    covered = {spec(recipe, Shape(28, 28, 1, ())).method for recipe in jobs.METHODS}
    assert covered == {name for name, method in METHODS.items() if method.trains}


class OneDevice(TorchDispatchMode):
    """The meta device lets some mixtures through that CUDA would refuse."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.dim()]
        assert len({tensor.device for tensor in tensors}) <= 1, function
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recipe", jobs.METHODS)
def test_no_tensor_is_made_on_the_wrong_device(recipe, device):
    shape = Shape(28, 28, 1, ("a", "b"))
    method, batch = (
        spec(recipe, shape).build().to(device),
        batch_for(shape, torch.device(device), 4),
    )
    with OneDevice():
        _, images = exercise(method, batch)
    assert images.device.type == device


@pytest.mark.parametrize(
    ("height", "width", "channels"),
    [(17, 17, 3), (28, 19, 3), (32, 32, 1), (64, 64, 3), (40, 128, 1), (128, 128, 3)],
)
@pytest.mark.parametrize("recipe", jobs.METHODS)
def test_size_and_channels_come_from_the_data(recipe, height, width, channels):
    shape = Shape(height, width, channels, ("a",) if height % 64 else (), captioned=height != 28)
    untrained, images = exercise(spec(recipe, shape).build(), batch_for(shape, CPU, 2))
    assert (untrained, images.shape) == ([], (2, channels, height, width))
    assert images.isfinite().all()


@pytest.mark.parametrize(
    ("recipe", "change"),
    [
        ("diffusion", "model.skip=concat"),
        ("diffusion", "model.spectral=true"),
        ("diffusion", "model.attention=2"),
        ("paper-diffusion", "model.skip=concat"),
        ("paper-diffusion", "model.condition=table"),
        ("distill", "model.student_steps=4"),
        ("distill", "model.adversarial_weight=0"),
        ("distill", "model.squash=false"),
    ],
)
def test_variants_train_all_their_weights(recipe, change):
    shape = Shape(28, 28, 1, ("a", "b"))
    untrained, images = exercise(spec(recipe, shape, change).build(), batch_for(shape, CPU))
    assert (untrained, images.shape) == ([], (3, 1, 28, 28))


@pytest.mark.parametrize("captioned", [False, True])
def test_images_teach_the_reader_only_where_captions_say_more_than_labels(captioned):
    shape = Shape(28, 28, 1, ("a", "b"), captioned)
    method = spec("diffusion", shape).build().requires_grad_()
    torch.nn.init.ones_(method.backbone.head.weight)  # at zero it passes nothing back
    method.loss(batch_for(shape, CPU))["flow"].backward()
    gradient = method.denoiser.reader.narrow.weight.grad
    assert (gradient is not None and bool(gradient.any())) == captioned


def test_a_student_starts_as_its_teacher_and_sharper_where_pixels_are_extreme():
    shape = Shape(28, 28, 1, ())
    method, batch = spec("distill", shape).build(), batch_for(shape, CPU)
    batch.images.fill_(0.5)[:, :, :7] = -1
    method.teacher.backbone.mean.fill_(0.25)  # all that an untrained U-Net draws
    method.calibrate(batch)
    images = method.sample(batch.text, batch.empty, batch.noise, SAMPLING)
    torch.testing.assert_close(images, torch.full_like(images, math.tanh(0.25 * (1.2 + 1.6 / 4))))


def test_the_flow_sampler_carries_noise_to_a_gaussian():
    mean, std = 0.3, 0.5

    def exact(x, t):
        return mean + (1 - t) * std**2 / ((1 - t) ** 2 * std**2 + t**2) * (x - (1 - t) * mean)

    noise = torch.linspace(-2, 2, 9)
    coarse, fine = (
        (samplers.adams_bashforth(exact, noise, n) - mean - std * noise).abs().max()
        for n in (16, 64)
    )
    assert coarse < 0.02
    assert fine < coarse / 10  # second order


def test_the_score_sampler_draws_from_a_gaussian():
    shape, mean, std = Shape(28, 28, 1, ()), 0.4, 0.2
    method = spec("paper-diffusion", shape).build()
    assert float(method.std(torch.ones(1))) == pytest.approx(math.sqrt(624 / (2 * math.log(25))))
    method.unet.forward = lambda x, t, *_: (
        method.std(t) * (mean - x) / (std**2 + method.std(t) ** 2)
    )
    batch = batch_for(shape, CPU, 8)
    images = (method.sample(batch.text, batch.empty, batch.noise, Sampling(steps=2000)) + 1) / 2
    assert (float(images.mean()), float(images.std())) == pytest.approx((mean, std), abs=0.008)


def test_discriminator_guidance_moves_samples_towards_what_it_calls_real():
    shape = Shape(28, 28, 1, ())
    method = spec("guide", shape).build()
    # Bright is real.
    method.discriminator.forward = lambda x, *_: Logits(0.05 * x.sum((1, 2, 3)), None, None)
    method.teacher.guided = lambda *_: lambda x, t: (1 - t) * x / 2

    def brightness(strength):
        batch, sampling = batch_for(shape, CPU), Sampling(steps=16, discriminator_guidance=strength)
        return float(method.sample(batch.text, batch.empty, batch.noise, sampling).mean())

    assert brightness(0) < brightness(1) < brightness(2)


def test_guidance_moves_away_from_the_negative_and_from_the_weak_guess():
    def guess(value):
        return lambda x, time: torch.full_like(x, value)

    sampling = Sampling(steps=10, guidance=3, guided_times=(0.3, 0.8), autoguidance=0.5)
    denoise = samplers.guided(guess(1.0), guess(0.75), guess(0.5), sampling)
    assert [float(denoise(torch.zeros(1), time)) for time in (0.5, 0.9)] == [1.75, 1.25]
