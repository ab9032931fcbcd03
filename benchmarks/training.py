"""Training images/s of the paper's recipes, beside the same networks in plain PyTorch loops.

The peers share our networks, and so already have their channels-last weights. Each rival runs in a
process of its own, since the allocator's settings are a process's, and they take turns.
"""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from multiprocessing.connection import Connection

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.loading import stock
from benchmarks.timing import prepared_mnist, rates
from t2i_dist import hardware, recipes, world
from t2i_dist.config import Config
from t2i_dist.data.loader import Batch
from t2i_dist.data.showcase import showcase
from t2i_dist.seeds import Noise
from t2i_dist.text.features import Text
from t2i_dist.training import loop, trainer
from t2i_dist.training.monitor import Monitor

DEVICE = hardware.default_device()
IMAGES_A_ROUND = 2048 if DEVICE.type == "cpu" else 16384
OURS, EAGER, AUTOCAST, BARE = (
    "t2i-dist",
    "eager fp32, WebDataset",
    "eager bf16, WebDataset",
    "bare compiled loop",
)
Step = Callable[[int], object]


def our_step(config: Config) -> Step:
    ranks = world.join().__enter__()
    ours, monitor = (
        trainer.Trainer(config, loop.check(config, 1), None, ranks),
        Monitor(config, ranks, 0, 0),
    )
    monitor.bar.disable = True

    def step(number: int) -> None:
        batches = [ours.loader.batch(number, rows) for rows in ours.plan.parts]
        monitor.record(number, ours.step(number, batches, 1.0))
        if number % config.log.every == 0:
            monitor.flush(number)

    return step


def plain_step(config: Config, kind: str) -> Step:
    inputs, size, bare = loop.check(config, 1), config.train.batch_size, kind == BARE
    data, method = inputs.data, trainer.build_method(config, inputs, DEVICE).train()
    networks = [method.get_submodule(phase.network) for phase in method.phases]
    settings = {
        "lr": config.optim.lr,
        "betas": config.optim.betas,
        "weight_decay": 0,
        "fused": bare or None,
    }
    optimizers = [torch.optim.AdamW(network.parameters(), **settings) for network in networks]
    names = Text.pad(data.features(showcase(data)[0])).to(DEVICE)
    if bare:
        hardware.tune()
        pixels = torch.from_numpy(data.train.images(np.arange(len(data.train)))).to(DEVICE)
        classes = torch.from_numpy(data.train.samples["label"].astype(np.int64)).to(DEVICE)
        for network in networks:
            network.compile()
    else:
        stream = stock(data, size, min(8, hardware.cores() - 1))

    def step(number: int) -> None:
        if bare:
            rows = torch.randint(len(pixels), (size,), device=DEVICE)
            images, labels = pixels[rows].permute(0, 3, 1, 2) / 255, classes[rows]
        else:
            images, labels = (tensor.to(DEVICE) for tensor in next(stream))
            images = images[:, None]
        noise = Noise.for_step(0, number, size, range(size), DEVICE)
        batch = Batch(images * 2 - 1, names.take(labels), labels, names, noise)
        for phase, network, optimizer in zip(method.phases, networks, optimizers, strict=True):
            network.requires_grad_()
            with hardware.autocast(DEVICE, kind != EAGER and hardware.uses_bf16("auto", DEVICE)):
                loss = sum(phase.loss(batch).values())
            loss.backward()
            optimizer.step()
            network.requires_grad_(False).zero_grad()

    return step


def serve(recipe: str, kind: str, line: Connection) -> None:
    with tempfile.TemporaryDirectory() as folder, suppress(EOFError):
        config = recipes.resolve(recipe, [f"run.dir={folder}", f"data.dir={prepared_mnist()}"])
        step, numbers = our_step(config) if kind == OURS else plain_step(config, kind), count(1)
        steps = max(1, IMAGES_A_ROUND // config.train.batch_size)
        while line.recv():
            for _ in range(steps):
                step(next(numbers))
            torch.get_device_module(DEVICE).synchronize()
            line.send(steps * config.train.batch_size)
        if kind == EAGER:
            with FlopCounterMode(display=False) as counter:
                step(1)
            line.send(counter.get_total_flops() / config.train.batch_size)


def compare(recipe: str) -> None:
    kinds = [OURS, EAGER, *[AUTOCAST] * hardware.uses_bf16("auto", DEVICE), BARE]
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
        ours = rates(f"{recipe}, training images/s", rivals)[OURS]
        lines[EAGER].send(False)
        print(f"  ours is {ours * lines[EAGER].recv() / 1e9:,.0f} GFLOP/s", flush=True)


if __name__ == "__main__":
    prepared_mnist()
    side = 2048 if DEVICE.type == "cpu" else 8192
    dtype = torch.bfloat16 if hardware.uses_bf16("auto", DEVICE) else torch.float32
    matrix = torch.randn(side, side, dtype=dtype, device=DEVICE)

    def multiply() -> float:
        float((matrix @ matrix)[0, 0])
        return 2 * side**3 / 1e9

    rates("The machine's matrix rate, GFLOP/s", {str(dtype): multiply})
    for name in sys.argv[1:] or ["paper-diffusion", "paper-dcgan"]:
        compare(name)
