"""The `transformer` recipe's network beside diffusers' class, with the same weights.

Each makes a forward and a backward pass on 16×16 latents with 16 text tokens, uncompiled. Then
each samples with guidance, in the same Euler steps. As in its pipeline, the peer takes both
halves of the guidance in one call, and so pads the empty caption.
"""

from collections.abc import Callable

import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from benchmarks.timing import rates
from t2i_dist.data.shape import Shape
from t2i_dist.methods.flow import Flow
from t2i_dist.models import prx
from t2i_dist.runs import recipes
from t2i_dist.runtime import hardware
from t2i_dist.seeds import ImageNoise
from t2i_dist.text.base import TextSpec
from t2i_dist.text.features import Text

BATCH, TOKENS, PASSES = 32, 16, 4

if __name__ == "__main__":
    hardware.tune()
    device, shape = hardware.default_device(), Shape(16, 16, 4, text=TextSpec("t5", 512, 512))
    ours = Flow(Flow.parse_settings(recipes.resolve("transformer").model), shape, None)
    theirs = prx.convert(ours.backbone, ours.denoiser.reader).to(device)
    ours.to(device)
    noisy, time = torch.randn(BATCH, *shape.image, device=device), torch.rand(BATCH, device=device)
    features = torch.randn(BATCH, 1 + TOKENS, 512).half()
    text = Text(features, torch.ones(BATCH, TOKENS, dtype=torch.bool)).to(device)

    def passes(forward: Callable[[], torch.Tensor]) -> Callable[[], int]:
        def work() -> int:
            for _ in range(PASSES):
                with hardware.autocast(device, hardware.uses_bf16("auto", device)):
                    loss = forward().float().square().mean()
                loss.backward()
            loss.item()
            return BATCH * PASSES

        return work

    rivals = {
        "t2i-dist": lambda: ours.denoiser(noisy, time, ours.condition(text)),
        "diffusers": lambda: theirs(noisy, time, text.tokens.float(), text.mask).sample,
    }
    rates("Training images/s", {name: passes(forward) for name, forward in rivals.items()}, 3)

    sampling = recipes.resolve("transformer").sample
    empty = Text(features[:1, :2], text.mask[:1, :1].cpu()).to(device)

    def sample_theirs() -> torch.Tensor:
        scheduler, x = FlowMatchEulerDiscreteScheduler(), torch.randn_like(noisy)
        scheduler.set_timesteps(sampling.steps, device)
        tokens, mask = text.tokens.float().repeat(2, 1, 1), text.mask.repeat(2, 1)
        for moment in scheduler.timesteps:
            both = theirs(x.repeat(2, 1, 1, 1), moment.view(1) / 1000, tokens, mask).sample
            x = scheduler.step(torch.lerp(*both.chunk(2), sampling.guidance), moment, x).prev_sample
        return x

    def samples(draw: Callable[[], torch.Tensor]) -> Callable[[], int]:
        def work() -> int:
            with torch.no_grad(), hardware.autocast(device, hardware.uses_bf16("auto", device)):
                return len(draw().cpu())

        return work

    noise = ImageNoise(list(range(BATCH)), device)
    rivals = {"t2i-dist": lambda: ours.sample(text, empty, noise, sampling)}
    rivals["diffusers"] = sample_theirs
    rates("Samples/s", {name: samples(draw) for name, draw in rivals.items()}, 3)
