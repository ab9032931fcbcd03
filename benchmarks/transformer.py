"""The `transformer` recipe's network beside diffusers' class, with the same weights.

Each makes a forward and a backward pass on 16×16 latents with 16 text tokens, uncompiled.
"""

from collections.abc import Callable

import torch

from benchmarks.timing import rates
from t2i_dist.data.shape import Shape
from t2i_dist.methods.flow import Flow
from t2i_dist.models import prx
from t2i_dist.runs import recipes
from t2i_dist.runtime import hardware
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
    rates("Images/s", {name: passes(forward) for name, forward in rivals.items()}, rounds=3)
