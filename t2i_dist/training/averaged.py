"""A method that runs on the EMA where it lies, so that no rank holds a second, whole model."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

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


def _units(module: nn.Module, path: str = "") -> Iterator[tuple[nn.Module, list[str]]]:
    """The modules whose parameters are gathered together, as at ZeRO stage 3."""
    is_leaf = getattr(module, "zero3_leaf", False)
    if own := [name for name, _ in module.named_parameters(path, recurse=is_leaf)]:
        yield module, own
    for name, child in () if is_leaf else module.named_children():
        yield from _units(child, f"{path}.{name}".removeprefix("."))


def _place(network: nn.Module, name: str, tensor: Tensor) -> None:
    """The old tensor stays as it is: a sampler that takes gradients may have kept it."""
    owner, _, own = name.rpartition(".")
    module = network.get_submodule(owner)
    is_parameter = isinstance(getattr(module, own), nn.Parameter)
    setattr(module, own, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def _gather(engine: Engine, network: nn.Module, names: list[str], *_: object) -> None:
    sizes = [engine.shapes[name].numel() for name in names]
    flat = engine.ema.flat.new_zeros(sum(sizes))
    for name, whole in zip(names, flat.split(sizes), strict=True):
        if piece := engine.optimizer.pieces.get(name):
            piece.within(whole).copy_(engine.ema.tensors[name])
        _place(network, name, whole.view(engine.shapes[name]))
    engine.world.add(flat)


def _release(network: nn.Module, names: list[str], *_: object) -> None:
    for name in names:
        _place(network, name, network.get_parameter(name).new_empty(0))


@torch.no_grad()
def attach(hollow: Method, engines: Sequence[Engine]) -> None:
    """If the EMA is sharded, each layer gathers its own at every call, in a collective."""
    for engine in engines:
        network, average = hollow.get_submodule(engine.phase.network), engine.ema.tensors
        for name in engine.ema.statistics:
            _place(network, name, average[name])
        for module, names in _units(network):
            if engine.plan.stage and engine.world.size > 1:
                module.register_forward_pre_hook(partial(_gather, engine, network, names))
                module.register_forward_hook(partial(_release, network, names))
            else:
                for name in names:
                    _place(network, name, average[name].view(engine.shapes[name]))
