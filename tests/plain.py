"""Training with nothing but PyTorch, as the reference for the engines.

Run as a module, it makes that comparison on every rank of a job: `-m plain CASES.json`.
"""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import torch

from t2i_dist.runs import recipes
from t2i_dist.runtime import hardware, world
from t2i_dist.training import loop, preflight, setup, trainer

EPSILON = 1e-8  # Adam's


def is_hidden(name, weight):
    """A convolution that does not touch the image, or a matrix of a layer of self-attention."""
    if weight.dim() == 4:
        return min(weight.shape[0], weight.shape[3]) >= 8
    return bool(
        re.search(r"(blocks|mix)\.\d+\.(project|query|key|value|out|gate|up|down)\.weight", name)
    )


def muon_step(weight, kept, settings, rate, beta):
    kept["momentum"] = beta * kept.get("momentum", 0) + (1 - beta) * weight.grad
    x = ((1 - beta) * weight.grad + beta * kept["momentum"]).flatten(1)
    x = x / (x.norm() + 1e-8)
    for _ in range(5):
        x = 3.4445 * x - 4.7750 * (x @ x.T) @ x + 2.0315 * (x @ x.T) @ (x @ x.T) @ x
    weight.data *= 1 - settings.lr * rate * settings.weight_decay
    weight.data -= settings.muon_lr * rate * x.view_as(weight)


def train_plainly(config, inputs, loader, parts, bf16):
    """Each part of the global batch is a forward pass of its own, as BatchNorm sees it."""
    settings = config.optim
    method = setup.build_method(config, inputs, loader.device)
    networks = [method.get_submodule(phase.network).train() for phase in method.phases]
    muon = {
        weight: {}
        for network in networks
        for name, weight in network.named_parameters()
        if settings.muon_lr and is_hidden(name, weight)
    }
    betas = [
        (settings.betas[0] if phase.momentum is None else phase.momentum, settings.betas[1])
        for phase in method.phases
    ]
    optimizers = [
        torch.optim.AdamW(
            [weight for weight in network.parameters() if weight not in muon],
            betas=own,
            eps=EPSILON,
            weight_decay=settings.weight_decay,
        )
        for network, own in zip(networks, betas, strict=True)
    ]
    for step in range(1, config.train.steps + 1):
        late = step / config.train.steps
        resting = tuple(p.network for p in method.phases if step % p.every or late <= p.start)
        batches = [replace(loader.batch(step, rows), resting=resting) for rows in parts]
        for phase, network, optimizer in zip(method.phases, networks, optimizers, strict=True):
            if phase.network in resting:
                continue
            rate = loop.rate(config, step) * phase.rate
            network.requires_grad_().zero_grad()
            for rows, batch in zip(parts, batches, strict=True):
                with hardware.autocast(loader.device, bf16):
                    loss = sum(phase.loss(batch).values())
                (loss * len(rows) / config.train.batch_size).backward()
            if settings.clip:
                torch.nn.utils.clip_grad_norm_(network.parameters(), settings.clip)
            optimizer.param_groups[0]["lr"] = settings.lr * rate
            optimizer.step()
            for weight in network.parameters():
                if weight in muon:
                    muon_step(weight, muon[weight], settings, rate, optimizer.defaults["betas"][0])
            network.requires_grad_(False)
    return method


def averaged(engine):
    """The whole EMA of a network's parameters, by the method's names."""
    whole = {name: engine.ema.flat.new_zeros(shape) for name, shape in engine.shapes.items()}
    for piece in engine.owned:
        piece.within(whole[piece.name]).copy_(engine.ema.tensors[piece.name])
    return {f"{engine.phase.network}.{name}": engine.world.add(t) for name, t in whole.items()}


def largest_gap(recipe, overrides, ranks):
    """The worst network's distance from plain PyTorch's weights, over how far those moved."""
    config = recipes.resolve(recipe, [*overrides, "optim.ema=0", "optim.weight_decay=0.1"])
    inputs = preflight.check(config, ranks.size)
    Path(config.run.dir).mkdir(parents=True, exist_ok=True)
    ours = trainer.Trainer(config, inputs, None, ranks)
    assert ours.speed_up() is None
    steps = range(1, config.train.steps + 1)
    for step, feed in zip(steps, ours.loader.feeds(steps, ours.plan.rows), strict=True):
        ours.step(step, feed, loop.rate(config, step))
    parts = [rows for own in ranks.gather(ours.plan.parts) for rows in own]
    plain = train_plainly(config, inputs, ours.loader, parts, ours.plan.bf16)
    start = setup.build_method(config, inputs, ranks.device)
    gaps = []
    for engine in ours.engines:
        found = averaged(engine)
        names = [name for name, _ in plain.named_parameters() if name in found]
        a, b, c = (
            torch.cat([weights[name].flatten().cpu() for name in names])
            for weights in (found, plain.state_dict(), start.state_dict())
        )
        gaps.append(float((a - b).norm() / (b - c).norm()))
    return max(gaps)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    with world.join() as ranks:
        gaps = {
            name: largest_gap(*case, ranks) for name, case in json.loads(path.read_text()).items()
        }
        ranks.first(lambda: path.with_suffix(".out").write_text(json.dumps(gaps)))
