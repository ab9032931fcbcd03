"""The linear denoiser, against Wiener's filter worked out on whole covariance matrices."""

import pytest
import torch

from t2i_dist.data.shape import Shape
from t2i_dist.models.spectrum import Spectrum

SHAPE, COUNT = Shape(6, 9, 3), 4096


@pytest.fixture
def fields():
    """A calibrated spectrum, and Gaussian images whose power falls with frequency."""
    torch.manual_seed(0)
    spectrum = Spectrum(SHAPE)
    deviations = 1 / (1 + torch.arange(6)[:, None] + torch.arange(27))
    images = spectrum._compose(deviations * torch.randn(COUNT, 6, 27))
    spectrum.calibrate(images)
    return spectrum, images


@pytest.mark.parametrize("time", [0.05, 0.3, 1.0])
def test_with_no_correction_it_is_the_best_linear_denoiser(fields, time):
    spectrum, images = fields
    noisy, seen = images.lerp(torch.randn_like(images), time), []

    def idle(given):
        seen.append(given)
        return torch.zeros_like(images)

    with torch.autocast("cpu", torch.bfloat16):
        found = spectrum(noisy, torch.full((COUNT,), time), idle)
    covariance = images.flatten(1).T.cov()
    mixed = (1 - time) ** 2 * covariance + time**2 * torch.eye(len(covariance))
    best = noisy.flatten(1) @ torch.linalg.solve(mixed, (1 - time) * covariance)
    error, least = (
        (x.flatten(1) - images.flatten(1)).square().mean().item() for x in (found, best)
    )
    assert error == pytest.approx(least, rel=0.03)
    assert seen[0][:, :3].var().item() == pytest.approx(1, rel=0.02)


def test_balancing_evens_the_errors_out_and_keeps_their_total(fields):
    spectrum, images = fields
    time = torch.full((COUNT,), 0.5)
    errors = spectrum(images.lerp(torch.randn_like(images), 0.5), time, lambda x: 0 * x[:, :3])
    errors -= images
    for power in (0, 0.5, 1):
        squares = spectrum.balance(errors, time, power).square().mean(0)
        assert squares.mean().item() == pytest.approx(errors.square().mean().item(), rel=0.02)
        assert (squares.max() < 1.5 * squares.min()) == (power == 1)
