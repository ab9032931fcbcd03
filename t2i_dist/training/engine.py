"""One phase of a method in a DeepSpeed engine, with its moving average and its saved state."""

import logging
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from t2i_dist.config import Optim
from t2i_dist.data.loader import Batch
from t2i_dist.methods.base import Losses, Phase
from t2i_dist.models.layers import Attention
from t2i_dist.runtime.world import World
from t2i_dist.training.checkpoints import Checkpoint, Fragment
from t2i_dist.training.layout import held_pieces
from t2i_dist.training.optimizer import Optimizer
from t2i_dist.training.plan import Plan

LARGEST_BUCKET = 25_000_000  # elements; DeepSpeed's default allocates 2 GB for any model
LARGEST_KEPT_WHOLE = 10_000  # elements of a parameter that stage 3 does not gather at each use


@cache
def _deepspeed(device_type: str) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device_type)
    logging.getLogger("DeepSpeed").disabled = True  # it warns of what we chose on purpose
    import deepspeed

    # Or it probes for a compiler, and builds a shared-memory operator for most of a minute.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    return deepspeed


def _settings(plan: Plan, weights: int) -> dict[str, Any]:
    bucket = min(LARGEST_BUCKET, 2 * weights)
    zero: dict[str, Any] = {"stage": plan.stage}
    zero |= {"reduce_bucket_size": bucket, "allgather_bucket_size": 2 * bucket}
    if plan.stage in (1, 2):
        zero["compute_grad_norm"] = False  # theirs waits for the device, and the optimizer has one
    if plan.stage == 1:  # one all-reduce of the gradients, with no copying into buckets first
        zero |= {"contiguous_gradients": False, "reduce_scatter": False}
    if plan.stage == 3:
        zero |= {"sub_group_size": 2**62, "stage3_param_persistence_threshold": LARGEST_KEPT_WHOLE}
        zero["leaf_module"] = {"classes": [Attention.__name__]}  # it reads its layers' weights
    return {
        "train_micro_batch_size_per_gpu": len(plan.parts[0]),
        "gradient_accumulation_steps": len(plan.parts),
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        # `bf16.enabled` would round the weights. With no "safe" module, gradients add up in fp32.
        "torch_autocast": {
            "enabled": plan.bf16,
            "dtype": "bfloat16",
            "lower_precision_safe_modules": [],
        },
        "timers": {"throughput": {"enabled": False}},  # they wait for the device twice a step
    }


class _Objective(nn.Module):
    """The engine's module owns one network, and runs the phase's whole loss.

    Other networks are called bare and frozen. Sending a loss back through another network's
    engine raises at most stages, and at stage 1 silently corrupts that network.
    """

    def __init__(self, network: nn.Module, phase: Phase) -> None:
        super().__init__()
        self.network, self.phase = network, phase

    def forward(self, batch: Batch) -> Losses:
        return self.phase.loss(batch)


class Engine:
    def __init__(
        self,
        network: nn.Module,
        phase: Phase,
        settings: Optim,
        plan: Plan,
        world: World,
        saved: Checkpoint | None,
    ) -> None:
        self.phase, self.plan, self.world, self.ema = phase, plan, world, settings.ema
        self.parameters = dict(network.train().requires_grad_().named_parameters())
        self.buffers = dict(network.named_buffers())
        self.shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        if saved:
            for name, tensor in network.state_dict().items():
                tensor.view(-1).copy_(saved.read(self._key("weights", name), 0, tensor.numel()))
        self.optimizer = Optimizer(self.parameters, settings)
        self.engine, *_ = _deepspeed(world.device.type).initialize(
            model=_Objective(network, phase),
            optimizer=self.optimizer,
            config=_settings(plan, sum(shape.numel() for shape in self.shapes.values())),
        )
        self.engine.enable_backward_allreduce = plan.stage > 0 or world.size > 1
        pieces = held_pieces(self.engine, self.parameters, plan.stage, world.rank)
        self.optimizer.attach(pieces, world if plan.stage else None, world.device)
        # At stage 0 all ranks hold everything, and take turns to speak for it.
        self.spoken_for = pieces if plan.stage else pieces[world.rank :: world.size]
        self.statistics = {n: b for n, b in self.buffers.items() if ".running_" in n}  # BatchNorm's
        self.moving = self.optimizer.weights | self.statistics
        self.average = {name: tensor.clone() for name, tensor in self.moving.items()}
        if saved:
            self._restore(saved)
        network.requires_grad_(False)
        if plan.compile:
            network.compile()

    def step(self, batches: Sequence[Batch], rate: float) -> dict[str, Tensor]:
        """Update the network. Returns figures whose mean over the ranks is the global batch's."""
        self._thaw(True)
        self.optimizer.rate = rate * self.phase.rate
        self.optimizer.norm = self.optimizer.not_a_number  # stage 3 skips a bad step by itself
        figures: dict[str, Tensor] = {}
        for batch, weight in zip(batches, self.plan.weights, strict=True):
            terms = self.engine(batch)
            total = torch.stack(list(terms.values())).sum()
            # The factor is the weight, or NaN: then the gradients are too, and all ranks skip.
            self.engine.backward(total * (total.detach() * 0 + weight), scale_wrt_gas=False)
            self.engine.step()
            for name, term in terms.items():
                figures[f"loss/{name}"] = term.detach() * weight + figures.get(f"loss/{name}", 0)
        self._thaw(False)
        return figures | {f"gradient_norm/{self.phase.network}": self.optimizer.norm}

    def _thaw(self, thawed: bool) -> None:
        for parameter in self.parameters.values():
            parameter.requires_grad = thawed

    def update_average(self, step: int) -> None:
        """The average spans about the last `ema` share of the steps so far."""
        for name, statistic in self.statistics.items():  # a skipped step's forward pass moved them
            torch.where(statistic.isfinite(), statistic, self.average[name], out=statistic)
        if self.moving:
            weight = 1 / (1 + self.ema * (step - 1))
            torch._foreach_lerp_(list(self.average.values()), list(self.moving.values()), weight)

    def averaged(self) -> dict[str, Tensor]:
        """The whole moving average, by the method's names, on every rank's CPU. A collective."""
        flat = torch.zeros(sum(sizes := [shape.numel() for shape in self.shapes.values()]))
        whole = dict(zip(self.shapes, flat.split(sizes), strict=True))
        for piece in self.spoken_for:
            piece.within(whole[piece.name]).copy_(self.average[piece.name])
        self.world.add(flat)
        buffers = {n: self.average.get(n, b).to("cpu", copy=True) for n, b in self.buffers.items()}
        state = {name: whole[name].view(shape).clone() for name, shape in self.shapes.items()}
        state |= self.world.gather(buffers)[0]  # BatchNorm's differ from rank to rank
        return {f"{self.phase.network}.{name}": tensor for name, tensor in state.items()}

    def _key(self, kind: str, name: str) -> str:
        return f"{kind}/{self.phase.network}.{name}"

    @property
    def _state(self) -> dict[str, dict[str, Tensor]]:
        optimizer = self.optimizer
        return {
            "average": self.average,
            "momentum": optimizer.momentum,
            "variance": optimizer.variance,
        }

    def fragments(self) -> dict[str, Fragment]:
        """This rank's share of a checkpoint."""
        starts = {piece.name: piece.start for piece in self.spoken_for}
        found = {}
        if self.world.leads:
            starts |= dict.fromkeys(self.buffers, 0)
            found[f"updates/{self.phase.network}"] = Fragment(0, self.optimizer.updates)
        kinds = {"weights": self.optimizer.weights | self.buffers, **self._state}
        for kind, tensors in kinds.items():
            for name in starts.keys() & tensors.keys():
                found[self._key(kind, name)] = Fragment(starts[name], tensors[name])
        return found

    def _restore(self, saved: Checkpoint) -> None:
        self.optimizer.updates.copy_(saved.read(f"updates/{self.phase.network}", 0, 1)[0])
        for kind, tensors in self._state.items():
            for name, tensor in tensors.items():
                start = self.optimizer.pieces[name].start if name in self.shapes else 0
                tensor.copy_(saved.read(self._key(kind, name), start, tensor.numel()))
