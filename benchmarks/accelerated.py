"""The usual way to train a diffusers network: Accelerate, fused AdamW, clipping and an EMA."""

import math
import time
from collections.abc import Callable, Iterable

import torch
from accelerate import Accelerator
from diffusers.training_utils import EMAModel
from torch import Tensor, nn

from t2i_dist.runtime import hardware

WARMUP_STEPS = 50


def train[B](
    network: nn.Module,
    loss: Callable[[nn.Module, B], Tensor],
    batches: Iterable[B],
    lr: float,
    seconds: float,
) -> int:
    """The cosine schedule follows the clock, so that it ends on time. Returns the steps.

    The network is left with its averaged weights.
    """
    bf16 = hardware.uses_bf16("auto", hardware.default_device())
    accelerator = Accelerator(mixed_precision="bf16" if bf16 else "no")
    prepared, optimizer = accelerator.prepare(
        network, torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), fused=True)
    )
    average = EMAModel(network.parameters(), use_ema_warmup=True, power=0.75, foreach=True)
    began = time.perf_counter()
    for step, batch in enumerate(batches):
        if (share := (time.perf_counter() - began) / seconds) >= 1:
            break
        rate = min(1, (1 + step) / WARMUP_STEPS) * (1 + math.cos(math.pi * share)) / 2
        optimizer.param_groups[0]["lr"] = lr * rate
        accelerator.backward(loss(prepared, batch))
        accelerator.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.step(network.parameters())
    average.copy_to(network.eval().parameters())
    return step
