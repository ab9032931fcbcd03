"""Training images/s of the paper's recipes, beside the same networks in plain PyTorch loops.

The peers share our networks, their channels-last weights and our allocator settings. They use
torch's own GroupNorm and convolutions, and the eager ones its usual attention too. Each rival has a
process of its own, and they take turns.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from itertools import count
from multiprocessing.connection import Connection

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.loading import stock
from benchmarks.timing import prepared_mnist, rates
from benchmarks.trainers import fresh_trainer
from t2i_dist.data.batch import Batch
from t2i_dist.data.showcase import showcase
from t2i_dist.models import cpu_forms
from t2i_dist.models.layers import Attention
from t2i_dist.runs import recipes
from t2i_dist.runtime import hardware, world
from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text
from t2i_dist.training import preflight, setup
from t2i_dist.training.monitor import Monitor

DEVICE = hardware.default_device()
HAS_BF16 = hardware.uses_bf16("auto", DEVICE)
IMAGES_A_ROUND = 2048 if DEVICE.type == "cpu" else 16384
OURS, EAGER, AUTOCAST, BARE = (
    "t2i-dist",
    "eager fp32, WebDataset",
    "eager bf16, WebDataset",
    "bare compiled loop",
)
RESIDENT = "eager bf16, data on the device"
type Step = Callable[[int], object]


class TorchNoise(Noise):
    """From torch's global generator, as a plain loop draws it."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(self.rows, *shape, device=DEVICE)

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(self.rows, *shape, device=DEVICE)


def our_step(recipe: str, stack: ExitStack) -> Step:
    ours = stack.enter_context(fresh_trainer(recipe, stack.enter_context(world.join())))
    monitor = stack.enter_context(closing(Monitor(ours.config, ours.world, 0, 0, None)))
    monitor.bar.disable = True

    def step(number: int) -> None:
        feed = ours.loader.feed(number, ours.plan.rows)
        monitor.record(number, ours.step(number, feed, 1.0))
        if number % ours.config.log.every == 0:
            monitor.flush(number)

    return step


def plain_step(recipe: str, kind: str) -> Step:
    config = recipes.resolve(recipe, [f"data.dir={prepared_mnist()}"])
    inputs, size, bare = preflight.check(config, 1), config.train.batch_size, kind == BARE
    resident = kind in (BARE, RESIDENT)
    data, method = inputs.data, setup.build_method(config, inputs, DEVICE).train()
    networks = [method.get_submodule(phase.network) for phase in method.phases]
    settings = {
        "lr": config.optim.lr,
        "betas": config.optim.betas,
        "weight_decay": 0,
        "fused": resident or None,
    }
    optimizers = [torch.optim.AdamW(network.parameters(), **settings) for network in networks]
    names = Text.pad(data.features(showcase(data)[0])).to(DEVICE)
    hardware.tune()
    cpu_forms.apply_to = lambda _: False
    if resident:
        pixels = torch.from_numpy(data.train.images(np.arange(len(data.train)))).to(DEVICE)
        classes = torch.from_numpy(data.train.samples["label"].astype(np.int64)).to(DEVICE)
        for network in networks if bare else ():
            network.compile()
    else:
        stream = stock(data, size, min(8, hardware.cores() - 1))
        for layer in method.modules():
            if isinstance(layer, Attention):
                layer.folds = False
    bf16 = kind == AUTOCAST or (resident and HAS_BF16)

    def step(number: int) -> None:
        if resident:
            rows = torch.randint(len(pixels), (size,), device=DEVICE)
            images, labels = pixels[rows].permute(0, 3, 1, 2) / 255, classes[rows]
        else:
            images, labels = (tensor.to(DEVICE) for tensor in next(stream))
            images = images[:, None]
        batch = Batch(images * 2 - 1, names.take(labels), labels, names, TorchNoise(size))
        for phase, network, optimizer in zip(method.phases, networks, optimizers, strict=True):
            network.requires_grad_()
            with hardware.autocast(DEVICE, bf16):
                loss = sum(phase.loss(batch).values())
            loss.backward()
            optimizer.step()
            network.requires_grad_(False).zero_grad()

    return step


def serve(recipe: str, kind: str, line: Connection) -> None:
    with ExitStack() as stack, suppress(EOFError):
        step = our_step(recipe, stack) if kind == OURS else plain_step(recipe, kind)
        size, numbers = recipes.resolve(recipe).train.batch_size, count(1)
        steps = max(1, IMAGES_A_ROUND // size)
        while line.recv():
            for _ in range(steps):
                step(next(numbers))
            torch.get_device_module(DEVICE).synchronize()
            line.send(steps * size)
        step = plain_step(recipe, RESIDENT)  # a compiled or replayed step hides its operations
        with FlopCounterMode(display=False) as counter:
            step(1)
        line.send(counter.get_total_flops() / size)


def compare(recipe: str, kinds: list[str], rounds: int) -> None:
    spawn, lines = multiprocessing.get_context("spawn"), {}
    with ExitStack() as stack:
        for kind in kinds:
            lines[kind], theirs = spawn.Pipe()
            worker = spawn.Process(target=serve, args=(recipe, kind, theirs))
            worker.start()
            stack.callback(worker.join)
            stack.callback(lines[kind].close)  # which ends it
            theirs.close()
        rivals = {
            kind: lambda line=line: line.send(True) or line.recv() for kind, line in lines.items()
        }
        ours = rates(f"{recipe}, training images/s", rivals, rounds)[OURS]
        lines[OURS].send(False)
        print(f"  ours is {ours * lines[OURS].recv() / 1e9:,.0f} GFLOP/s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["paper-diffusion", "paper-dcgan"])
    options = parser.parse_args()
    prepared_mnist()
    side = 2048 if DEVICE.type == "cpu" else 8192
    matrix = torch.randn(side, side, dtype=torch.bfloat16 if HAS_BF16 else None, device=DEVICE)

    def multiply() -> float:
        float((matrix @ matrix)[0, 0])
        return 2 * side**3 / 1e9

    rates("The machine's matrix rate, GFLOP/s", {str(matrix.dtype): multiply})
    for name in options.recipes:
        compare(name, [OURS, EAGER, *[AUTOCAST] * HAS_BF16, BARE], 5)
