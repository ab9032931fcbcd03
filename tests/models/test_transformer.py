import pytest
import torch

from t2i_dist.data.shape import Shape
from t2i_dist.methods import samplers
from t2i_dist.models import prx
from t2i_dist.models.transformer import Transformer, TransformerSettings
from t2i_dist.text.base import TextSpec
from t2i_dist.text.features import Text

SETTINGS = TransformerSettings(width=32, head_width=16, depth=2, text_width=12)
SHAPE = Shape(8, 8, 3, text=TextSpec("test", 20, 9))


@pytest.fixture
def parts():
    torch.manual_seed(0)
    network, reader = Transformer(SETTINGS, SHAPE), Transformer.reader(SETTINGS, SHAPE)
    with torch.no_grad():
        for weight in (*network.parameters(), *reader.parameters()):
            weight.normal_(std=0.3)
    text = Text(torch.randn(3, 6, 20).half() + 2, torch.arange(5) < torch.tensor([[5], [1], [3]]))
    reader.standardise.calibrate(text)
    return network, reader, text


def test_diffusers_class_gives_the_same_velocity_from_its_weights(parts):
    network, reader, text = parts
    noisy, time = torch.randn(3, 3, 6, 10), torch.tensor([0.1, 0.5, 1.0])
    ours = (noisy - network(noisy, time, reader(text))) / time.view(-1, 1, 1, 1)
    theirs = prx.convert(network, reader)(noisy, time, text.tokens.float(), text.mask).sample
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=2e-3)


def test_recomputing_keeps_the_gradients(parts):
    network, reader, text = parts
    noisy, gradients = torch.randn(3, 3, 7, 9), []
    for network.recompute in (False, True):
        loss = network(noisy, torch.full((3,), 0.5), reader(text)).square().mean()
        gradients.append(torch.autograd.grad(loss, list(network.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("shift", [1, 2.5])
def test_euler_steps_as_diffusers_scheduler_does(shift):
    from diffusers import FlowMatchEulerDiscreteScheduler

    scheduler = FlowMatchEulerDiscreteScheduler(shift=shift)
    scheduler.set_timesteps(5)
    x = start = torch.linspace(-2, 2, 9)
    for moment in scheduler.timesteps:
        x = scheduler.step((x * moment / 1000).sin(), moment, x).prev_sample
    ours = samplers.euler(lambda x, t: x - t * (x * t).sin(), start, 5, shift)
    torch.testing.assert_close(ours, x)
