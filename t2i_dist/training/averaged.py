"""A method that runs on the EMA where it lies, so that no rank holds a second, whole model."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import nn

from t2i_dist.methods.base import Method
from t2i_dist.training.engine import Engine


def hollow_copy(method: Method) -> Method:
    """Before the engines take it over. The networks that train get empty parameters.

    All else is shared: a teacher, the frozen ResNet, and the buffers.
    """
    memo: dict[int, object] = {id(t): t for t in (*method.parameters(), *method.buffers())}
    for phase in method.phases:
        for parameter in method.get_submodule(phase.network).parameters():
            memo[id(parameter)] = nn.Parameter(parameter.new_empty(0), requires_grad=False)
    return copy.deepcopy(method, memo)


def _units(
    module: nn.Module, path: str = ""
) -> Iterator[tuple[nn.Module, dict[str, nn.Parameter]]]:
    """The modules whose parameters are gathered together, as at ZeRO stage 3."""
    is_leaf = getattr(module, "zero3_leaf", False)
    if own := dict(module.named_parameters(path, recurse=is_leaf)):
        yield module, own
    for name, child in () if is_leaf else module.named_children():
        yield from _units(child, f"{path}.{name}".removeprefix("."))


def _gather(engine: Engine, parameters: dict[str, nn.Parameter], *_: object) -> None:
    sizes = [engine.shapes[name].numel() for name in parameters]
    flat = engine.ema.flat.new_zeros(sum(sizes))
    for (name, parameter), whole in zip(parameters.items(), flat.split(sizes), strict=True):
        if piece := engine.optimizer.pieces.get(name):
            piece.within(whole).copy_(engine.ema.tensors[name])
        parameter.data = whole.view(engine.shapes[name])
    engine.world.add(flat)


def _release(parameters: dict[str, nn.Parameter], *_: object) -> None:
    for parameter in parameters.values():
        parameter.data = parameter.new_empty(0)


@torch.no_grad()
def attach(hollow: Method, engines: Sequence[Engine]) -> None:
    """If the EMA is sharded, each layer gathers its own at every call, in a collective."""
    for engine in engines:
        network, average = hollow.get_submodule(engine.phase.network), engine.ema.tensors
        for name in engine.ema.statistics:
            owner, _, own = name.rpartition(".")
            setattr(network.get_submodule(owner), own, average[name])
        for module, parameters in _units(network):
            if engine.plan.stage and engine.world.size > 1:
                module.register_forward_pre_hook(partial(_gather, engine, parameters))
                module.register_forward_hook(partial(_release, parameters))
            else:
                for name, parameter in parameters.items():
                    parameter.data = average[name].view(engine.shapes[name])
