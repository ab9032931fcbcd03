"""An engine's state by tensor name: into a checkpoint, and out of one."""

from torch import Tensor, nn

from t2i_dist.runs.checkpoint import Checkpoint
from t2i_dist.training.checkpoints import Fragment
from t2i_dist.training.engine import Engine


def sharded(engine: Engine) -> dict[str, dict[str, Tensor]]:
    """What a rank holds beside the weights, by the checkpoint's kinds."""
    optimizer = engine.optimizer
    return {
        "average": engine.ema.tensors,
        "momentum": optimizer.momentum,
        "variance": optimizer.variance,
    }


def fragments(engine: Engine) -> dict[str, Fragment]:
    """This rank's share of a checkpoint."""
    network, starts = engine.phase.network, {piece.name: piece.start for piece in engine.owned}
    found = {}
    if engine.world.leads:
        starts |= dict.fromkeys(engine.buffers, 0)
        found[f"updates/{network}"] = Fragment(0, engine.optimizer.updates)
    kinds = {"weights": engine.optimizer.weights | engine.buffers, **sharded(engine)}
    for kind, tensors in kinds.items():
        for name in starts.keys() & tensors.keys():
            found[f"{kind}/{network}.{name}"] = Fragment(starts[name], tensors[name])
    return found


def load_weights(network: nn.Module, path: str, saved: Checkpoint) -> None:
    """Before an engine shards them. `path` is the network's name in its method."""
    for name, tensor in network.state_dict().items():
        tensor.view(-1).copy_(saved.read(f"weights/{path}.{name}", 0, tensor.numel()))


def load_sharded(engine: Engine, saved: Checkpoint) -> None:
    network, optimizer = engine.phase.network, engine.optimizer
    optimizer.updates.copy_(saved.read(f"updates/{network}", 0, 1)[0])
    for kind, tensors in sharded(engine).items():
        for name, tensor in tensors.items():
            start = optimizer.pieces[name].start if name in engine.shapes else 0
            tensor.copy_(saved.read(f"{kind}/{network}.{name}", start, tensor.numel()))
