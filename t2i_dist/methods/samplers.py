"""Solvers that carry noise to an image. They call a function, and know nothing of networks."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from t2i_dist.config import Sampling
from t2i_dist.seeds import Noise

type Denoiser = Callable[[Tensor, float], Tensor]
"""From a noisy image and its time, between 0 and 1, to the clean image."""


def guided(
    conditional: Denoiser, negative: Denoiser, weak: Denoiser | None, sampling: Sampling
) -> Denoiser:
    """Classifier-free guidance, within `guided_times` only (Kynkäänniemi et al., 2024).

    At higher noise it would cost variety, and at lower noise it changes nothing but the cost.
    A `weak` network makes the same mistakes as the main one, only more so. So moving away from its
    guess mends them, and costs no variety (autoguidance: Karras et al., 2024).
    """
    first, last = sampling.guided_times
    half = 0.5 / sampling.steps

    def denoise(x: Tensor, time: float) -> Tensor:
        clean = conditional(x, time)
        # A step gets the share of guidance that its stretch of time has in the interval.
        share = (min(last, time + half) - max(first, time - half)) / (2 * half)
        if sampling.solver == "euler":
            share = float(first <= time <= last)
        moved = clean
        if sampling.guidance != 1 and share > 0:
            moved = clean.lerp(negative(x, time), (1 - sampling.guidance) * share)
        if weak and sampling.autoguidance:
            moved = moved.add(clean - weak(x, time), alpha=sampling.autoguidance)
        return moved

    return denoise


def shifted[T: (float, Tensor)](time: T, shift: float) -> T:
    """The time at which the noise is `shift` times as strong, beside the image."""
    return time if shift == 1 else shift * time / (1 + (shift - 1) * time)


def adams_bashforth(
    denoise: Denoiser, x: Tensor, steps: int, shift: float = 1, last: float = 0, first: float = 1
) -> Tensor:
    """Solves the flow's ODE from `first` to `last`, to second order, with one call a step."""
    previous, before = None, 1.0
    times = (shifted(first - (first - last) * n / steps, shift) for n in range(steps + 1))
    for time, following in pairwise(times):
        velocity, stride = (x - denoise(x, time)) / time, following - time
        slope = velocity if previous is None else previous.lerp(velocity, 1 + stride / before / 2)
        x, previous, before = x + stride * slope, velocity, stride
    return x


def euler(
    denoise: Denoiser, x: Tensor, steps: int, shift: float = 1, last: float = 0, first: float = 1
) -> Tensor:
    """To first order, at the times of diffusers' `FlowMatchEulerDiscreteScheduler`."""
    grid = torch.linspace(first, last + shifted(1e-3, shift), steps, dtype=torch.float64).tolist()
    for time, following in pairwise(shifted(each, shift) for each in (*grid, last)):
        x = denoise(x, time).lerp(x, following / time)
    return x


SOLVERS = {"adams": adams_bashforth, "euler": euler}


def euler_maruyama(
    score: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    noise: Noise,
    sigma: float,
    steps: int,
    last: float,
) -> Tensor:
    """Reverses dx = σ^t dw from t = 1 to `last`. The last step adds no noise."""
    stride = (1 - last) / max(1, steps - 1)
    for time in torch.linspace(1, last, steps, device=x.device):
        diffusion = sigma**time
        mean = x + diffusion**2 * score(x, time) * stride
        x = mean + diffusion * stride**0.5 * noise.image(*x.shape[1:])
    return mean
