"""The `transformer` recipe's held-out loss, beside the same network in diffusers under Accelerate.

The peer gets our batches, standardised text and noise levels for nothing, and a multiple of our
time. Each of its settings is trained at that full length.
"""

import argparse
import shutil
from functools import partial
from itertools import count, product
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import accelerated
from benchmarks.timing import RUNS, command
from t2i_dist.data.batch import Batch
from t2i_dist.methods.flow import Flow, add_noise, per_image, velocity_error
from t2i_dist.models import prx
from t2i_dist.runs import model_file, recipes
from t2i_dist.runtime import world
from t2i_dist.training import preflight, setup

RUN = RUNS / "transformer-race"
HELD_OUT = 64, 8  # images in a batch, and batches


def peer_loss(ours: Flow, network: nn.Module, batch: Batch) -> Tensor:
    time = ours.times(batch.noise, batch.images.shape[2:])
    noisy = add_noise(batch.images, time, batch.noise)
    tokens, mask = ours.denoiser.reader.standardise.tokens(batch.text)
    velocity = network(noisy, time, tokens, mask).sample.float()
    return velocity_error(noisy - per_image(time) * velocity, batch.images, time)


def race(options: argparse.Namespace, ranks: world.World) -> None:
    shutil.rmtree(RUN, ignore_errors=True)
    settings = [f"data.dir={options.set}", f"run.dir={RUN}", f"train.steps={options.steps}"]
    seconds = command("train", "--config", "transformer", *settings, *options.ours).training_seconds
    ours = model_file.read(RUN).method().to(ranks.device)
    config = recipes.resolve("transformer", settings)
    inputs = preflight.check(config, 1)

    @torch.no_grad()
    def held_out(loss: partial[Tensor]) -> float:
        batches = setup.fixed_batches(inputs.data.test, config.data, ours, *HELD_OUT, ranks.device)
        return float(torch.stack(list(map(loss, batches))).mean())

    loss = held_out(partial(ours.held_out_loss))
    print(f"t2i-dist: {seconds:.0f} s, {options.steps:,} steps, loss {loss:.4f}", flush=True)
    for multiple, size, lr in product(options.multiples, options.batches, options.rates):
        torch.manual_seed(0)
        backbone, sized = ours.backbone, [*settings, f"train.batch_size={size}"]
        network = prx.build(backbone.settings, len(backbone.mean), inputs.data.shape.text.width)
        loader = setup.build_loader(recipes.resolve("transformer", sized), inputs, ours, ranks)
        batches = map(partial(loader.batch, rows=range(size)), count(1))
        steps = accelerated.train(
            network.to(ranks.device), partial(peer_loss, ours), batches, lr, multiple * seconds
        )
        loss = held_out(partial(peer_loss, ours, network))
        print(
            f"diffusers, {multiple:g}× as long, batch {size}, rate {lr:g}: "
            f"{steps:,} steps, loss {loss:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", type=Path, help="a prepared set")
    parser.add_argument("--steps", type=int, default=800, help="ours")
    parser.add_argument("--ours", nargs="*", default=["train.batch_size=16"], metavar="KEY=VALUE")
    parser.add_argument("--multiples", nargs="+", type=float, default=[2])
    parser.add_argument("--batches", nargs="+", type=int, default=[16])
    parser.add_argument("--rates", nargs="+", type=float, default=[3e-3, 6e-3])
    with world.join() as joined:
        race(parser.parse_args(), joined)
